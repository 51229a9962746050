// Attention over spans. Keys are read in place, and none after a query's own position is touched.
#include "common.h"

// Mirrors `_Spans` in ops.py. Queries are [tokens, heads, head_dim], and keys and values [slots, kv_heads, ...].
struct Spans {
    const Index* slots;  // every span's slots, end to end
    const Index* table;  // per span: where its slots start, their number, its first query, its number of queries
    Index count, longest, heads, kv_heads, head_dim, value_dim, window, threads;
    double scale;
};

namespace {

// PANEL queries of one span and one KV head, a lane each. Arrays of `[i][lane]` are called columns.
struct Tile {
    const Index* slots;  // those that any of these queries attends to
    Index key_count, head, used;
    Index row[PANEL];  // token * heads + head
    int32_t last[PANEL];  // each query's own key, as an index in `slots`
};

// Calls `work` on this thread's share of the tiles.
template <class Work>
INLINE void for_each_tile(const Spans& s, Work work) {
    const Index group = s.heads / s.kv_heads, thread = omp_get_thread_num(), threads = omp_get_num_threads();
    Index tile_index = 0;
    for (const Index* span = s.table; span < s.table + 4 * s.count; span += 4)
        for (Index head = 0; head < s.kv_heads; head++)
            for (Index start = 0; start < span[3] * group; start += PANEL) {
                if (tile_index++ % threads != thread) continue;
                const Index before = span[1] - span[3], from = max_index(0, before + start / group + 1 - s.window);
                Tile tile = {s.slots + span[0] + from, 0, head, min_index(PANEL, span[3] * group - start), {}, {}};
                for (Index lane = 0; lane < PANEL; lane++) {
                    const Index query = start + min_index(lane, tile.used - 1);
                    tile.row[lane] = (span[2] + query / group) * s.heads + head * group + query % group;
                    tile.last[lane] = before + query / group - from;
                }
                tile.key_count = tile.last[PANEL - 1] + 1;
                work(tile);
            }
}

void to_columns(const Tile& tile, const float* rows, Index head_dim, float factor, float* columns) {
    for (Index lane = 0; lane < PANEL; lane++)
        for (Index d = 0; d < head_dim; d++) columns[d * PANEL + lane] = rows[tile.row[lane] * head_dim + d] * factor;
}

// out[key] = that key's row of `keys` times `columns`
void dot_keys(const Spans& s, const Tile& tile, const float* keys, Index head_dim, const float* columns, float* out) {
    for (Index first = 0; first < tile.key_count; first += ROWS) {
        const float* rows[ROWS];
        UNROLLED for (int r = 0; r < ROWS; r++)
            rows[r] = keys + (tile.slots[min_index(first + r, tile.key_count - 1)] * s.kv_heads + tile.head) * head_dim;
        Vector sums[ROWS][2] = {};
        multiply(sums, [&](int r, Index d) { return rows[r][d]; }, columns, PANEL, 0, head_dim);
        store(sums, out + first * PANEL, PANEL);
    }
}

// Each query's row of `out` = factor * the sum over keys of `probs[key]` times that key's row of `values`
void sum_over_keys(const Spans& s, const Tile& tile, const float* values, Index head_dim, const float* probs,
                   const float* factor, float* out) {
    const Index stride = s.kv_heads * head_dim;
    for (Index next = 0; next < head_dim; next += ROWS) {
        const Index first = min_index(next, head_dim - ROWS);
        const float* part = values + tile.head * head_dim + first;
        Vector sums[ROWS][2] = {};
        multiply(sums, [&](int r, Index key) { return part[tile.slots[key] * stride + r]; }, probs, PANEL, 0,
                 tile.key_count);
        float columns[ROWS * PANEL];
        store(sums, columns, PANEL);
        for (Index lane = 0; lane < tile.used; lane++)
            UNROLLED for (int r = 0; r < ROWS; r++)
                out[tile.row[lane] * head_dim + first + r] = columns[r * PANEL + lane] * factor[lane];
    }
}

// Each key's row of `out` += the sum over queries of `probs[key]` times that query's row. `out` has padded rows.
void add_to_keys(const Spans& s, const Tile& tile, const float* rows, Index head_dim, float factor, const float* probs,
                 float* copy, float* out) {
    const Index padded = round_up(head_dim, PANEL);
    for (Index lane = 0; lane < tile.used; lane++) {
        for (Index d = 0; d < head_dim; d++) copy[lane * padded + d] = rows[tile.row[lane] * head_dim + d] * factor;
        for (Index d = head_dim; d < padded; d++) copy[lane * padded + d] = 0;
    }
    for (Index first = 0; first < tile.key_count; first += ROWS)
        for (Index d = 0; d < padded; d += PANEL) {
            Vector sums[ROWS][2] = {};
            multiply(sums, [&](int r, Index lane) { return probs[(first + r) * PANEL + lane]; }, copy + d, padded, 0,
                     tile.used);
            UNROLLED for (int r = 0; r < ROWS; r++)
                if (first + r < tile.key_count) {
                    float* to = out + (tile.slots[first + r] * s.kv_heads + tile.head) * padded + d;
                    at(to) += sums[r][0], at(to + LANES) += sums[r][1];
                }
        }
}

// logits[key][lane] = scale * query . key, or minus infinity where the key is masked
void compute_logits(const Spans& s, const Tile& tile, const float* query, const float* key, float* columns,
                    float* logits) {
    to_columns(tile, query, s.head_dim, s.scale, columns);
    dot_keys(s, tile, key, s.head_dim, columns, logits);
    for (Index lane = 0; lane < PANEL; lane++) {
        for (Index k = tile.last[lane] + 1; k < tile.key_count; k++) logits[k * PANEL + lane] = -INF;
        for (Index k = 0; k <= tile.last[lane] - s.window; k++) logits[k * PANEL + lane] = -INF;
    }
}

}  // namespace

extern "C" Index panel() { return PANEL; }

extern "C" void attend(const Spans* spans, const float* query, const float* key, const float* value, float* out,
                       float* logsumexp) {
    const Spans& s = *spans;
#pragma omp parallel num_threads(s.threads)
    {
        Scratch<float> columns(s.head_dim * PANEL), logits((s.longest + ROWS) * PANEL);
        for_each_tile(s, [&](const Tile& tile) {
            compute_logits(s, tile, query, key, columns, logits);
            float row_max[PANEL], row_sum[PANEL] = {}, *__restrict probs = logits;
            for (Index lane = 0; lane < PANEL; lane++) row_max[lane] = -INF;
            for (Index k = 0; k < tile.key_count; k++)
                for (int half = 0; half < PANEL; half += LANES) {
                    Vector logit = load(probs + k * PANEL + half);
                    at(row_max + half) = logit > at(row_max + half) ? logit : at(row_max + half);
                }
            for (Index k = 0; k < tile.key_count; k++)
#pragma omp simd
                for (Index lane = 0; lane < PANEL; lane++)
                    row_sum[lane] += probs[k * PANEL + lane] = fast_exp(probs[k * PANEL + lane] - row_max[lane]);
            for (Index lane = 0; lane < tile.used; lane++) {
                logsumexp[tile.row[lane]] = row_max[lane] + __builtin_logf(row_sum[lane]);
                row_sum[lane] = 1 / row_sum[lane];
            }
            sum_over_keys(s, tile, value, s.value_dim, probs, row_sum, out);
        });
    }
}

// Threads share keys, so each adds into its own zeroed copy of `d_key` and `d_value`, of `slot_count` rows.
extern "C" void attend_backward(const Spans* spans, const float* query, const float* key, const float* value,
                                const float* out, const float* logsumexp, const float* d_out, float* d_query,
                                float* d_key, float* d_value, Index slot_count) {
    const Spans& s = *spans;
#pragma omp parallel num_threads(s.threads)
    {
        const Index copy = omp_get_thread_num() * slot_count * s.kv_heads;
        Scratch<float> columns(round_up(max_index(s.head_dim, s.value_dim), PANEL) * PANEL);
        Scratch<float> logits((s.longest + ROWS) * PANEL), d_probs((s.longest + ROWS) * PANEL);
        for_each_tile(s, [&](const Tile& tile) {
            compute_logits(s, tile, query, key, columns, logits);
            to_columns(tile, d_out, s.value_dim, 1, columns);
            dot_keys(s, tile, value, s.value_dim, columns, d_probs);
            float sums[PANEL], mean[PANEL], scale[PANEL], *__restrict probs = logits, *__restrict d_logits = d_probs;
            for (Index lane = 0; lane < PANEL; lane++) {
                const Index row = tile.row[lane];
                float dot = 0;
#pragma omp simd reduction(+ : dot)
                for (Index d = row * s.value_dim; d < (row + 1) * s.value_dim; d++) dot += out[d] * d_out[d];
                sums[lane] = logsumexp[row], mean[lane] = dot, scale[lane] = s.scale;
            }
            for (Index k = 0; k < tile.key_count; k++)
#pragma omp simd
                for (Index lane = 0; lane < PANEL; lane++) {
                    const float prob = probs[k * PANEL + lane] = fast_exp(probs[k * PANEL + lane] - sums[lane]);
                    d_logits[k * PANEL + lane] = prob * (d_logits[k * PANEL + lane] - mean[lane]);
                }
            sum_over_keys(s, tile, key, s.head_dim, d_logits, scale, d_query);
            add_to_keys(s, tile, query, s.head_dim, s.scale, d_logits, columns,
                        d_key + copy * round_up(s.head_dim, PANEL));
            add_to_keys(s, tile, d_out, s.value_dim, 1, probs, columns, d_value + copy * round_up(s.value_dim, PANEL));
        });
    }
}
