// Attention over spans. Keys are read where they lie, and none after a query's own position is touched.
#include "common.h"

// Mirrors `_Spans` in attention.py. Tensors are [tokens, heads, width].
struct Spans {
    const Index* paths;  // every span's keys, end to end
    const Index* table;  // per span: where its path starts, its length, its first query, its number of queries
    Index count, longest, heads, key_heads, width, value_width, window, threads;
    double scale;
};

namespace {

// PANEL queries of one span and one key head, a lane each. Arrays of `[i][lane]` are called columns.
struct Tile {
    const Index* keys;  // the slots that any of these queries sees
    Index seen, head, used;
    Index row[PANEL];  // token * heads + head
    int32_t last[PANEL];  // in `keys`
};

template <class Work>
INLINE void for_my_tiles(const Spans& s, Work work) {
    const Index group = s.heads / s.key_heads, me = omp_get_thread_num(), team = omp_get_num_threads();
    Index turn = 0;
    for (const Index* span = s.table; span < s.table + 4 * s.count; span += 4)
        for (Index head = 0; head < s.key_heads; head++)
            for (Index start = 0; start < span[3] * group; start += PANEL) {
                if (turn++ % team != me) continue;
                const Index before = span[1] - span[3], from = most(0, before + start / group + 1 - s.window);
                Tile tile = {s.paths + span[0] + from, 0, head, least(PANEL, span[3] * group - start), {}, {}};
                for (Index lane = 0; lane < PANEL; lane++) {
                    const Index query = start + least(lane, tile.used - 1);
                    tile.row[lane] = (span[2] + query / group) * s.heads + head * group + query % group;
                    tile.last[lane] = before + query / group - from;
                }
                tile.seen = tile.last[PANEL - 1] + 1;
                work(tile);
            }
}

void to_columns(const Tile& tile, const float* rows, Index width, float factor, float* columns) {
    for (Index lane = 0; lane < PANEL; lane++)
        for (Index d = 0; d < width; d++) columns[d * PANEL + lane] = rows[tile.row[lane] * width + d] * factor;
}

// out[key] = that key's row of `keys` times `columns`
void per_key(const Spans& s, const Tile& tile, const float* keys, Index width, const float* columns, float* out) {
    for (Index first = 0; first < tile.seen; first += ROWS) {
        const float* rows[ROWS];
        UNROLLED for (int r = 0; r < ROWS; r++) rows[r] = keys + (tile.keys[least(first + r, tile.seen - 1)] * s.key_heads + tile.head) * width;
        Vector sums[ROWS][2] = {};
        multiply(sums, [&](int r, Index d) { return rows[r][d]; }, columns, PANEL, 0, width);
        store(sums, out + first * PANEL, PANEL);
    }
}

// Each query's row of `out` = factor * the sum over keys of `weights[key]` times that key's row of `values`
void over_keys(const Spans& s, const Tile& tile, const float* values, Index width, const float* weights, const float* factor, float* out) {
    const Index stride = s.key_heads * width;
    for (Index next = 0; next < width; next += ROWS) {
        const Index first = least(next, width - ROWS);
        const float* part = values + tile.head * width + first;
        Vector sums[ROWS][2] = {};
        multiply(sums, [&](int r, Index key) { return part[tile.keys[key] * stride + r]; }, weights, PANEL, 0, tile.seen);
        float columns[ROWS * PANEL];
        store(sums, columns, PANEL);
        for (Index lane = 0; lane < tile.used; lane++)
            UNROLLED for (int r = 0; r < ROWS; r++) out[tile.row[lane] * width + first + r] = columns[r * PANEL + lane] * factor[lane];
    }
}

// Each key's row of `out` += the sum over queries of `weights[key]` times that query's row. `out` has padded rows.
void onto_keys(const Spans& s, const Tile& tile, const float* rows, Index width, float factor, const float* weights, float* copy, float* out) {
    const Index padded = rounded_up(width, PANEL);
    for (Index lane = 0; lane < tile.used; lane++) {
        for (Index d = 0; d < width; d++) copy[lane * padded + d] = rows[tile.row[lane] * width + d] * factor;
        for (Index d = width; d < padded; d++) copy[lane * padded + d] = 0;
    }
    for (Index first = 0; first < tile.seen; first += ROWS)
        for (Index d = 0; d < padded; d += PANEL) {
            Vector sums[ROWS][2] = {};
            multiply(sums, [&](int r, Index lane) { return weights[(first + r) * PANEL + lane]; }, copy + d, padded, 0, tile.used);
            UNROLLED for (int r = 0; r < ROWS; r++)
                if (first + r < tile.seen) {
                    float* to = out + (tile.keys[first + r] * s.key_heads + tile.head) * padded + d;
                    at(to) += sums[r][0], at(to + LANES) += sums[r][1];
                }
        }
}

void scores_of(const Spans& s, const Tile& tile, const float* query, const float* key, float* columns, float* scores) {
    to_columns(tile, query, s.width, s.scale, columns);
    per_key(s, tile, key, s.width, columns, scores);
    for (Index lane = 0; lane < PANEL; lane++) {
        for (Index k = tile.last[lane] + 1; k < tile.seen; k++) scores[k * PANEL + lane] = -INFINITE;
        for (Index k = 0; k <= tile.last[lane] - s.window; k++) scores[k * PANEL + lane] = -INFINITE;
    }
}

}  // namespace

extern "C" Index panel() { return PANEL; }

extern "C" void attend(const Spans* spans, const float* query, const float* key, const float* value, float* out, float* log_sum) {
    const Spans& s = *spans;
#pragma omp parallel num_threads(s.threads)
    {
        Scratch<float> columns(s.width * PANEL), scores((s.longest + ROWS) * PANEL);
        for_my_tiles(s, [&](const Tile& tile) {
            scores_of(s, tile, query, key, columns, scores);
            float top[PANEL], total[PANEL] = {}, *__restrict weights = scores;
            for (Index lane = 0; lane < PANEL; lane++) top[lane] = -INFINITE;
            for (Index k = 0; k < tile.seen; k++)
                for (int half = 0; half < PANEL; half += LANES) {
                    Vector score = load(weights + k * PANEL + half);
                    at(top + half) = score > at(top + half) ? score : at(top + half);
                }
            for (Index k = 0; k < tile.seen; k++)
#pragma omp simd
                for (Index lane = 0; lane < PANEL; lane++) total[lane] += weights[k * PANEL + lane] = exponential(weights[k * PANEL + lane] - top[lane]);
            for (Index lane = 0; lane < tile.used; lane++) {
                log_sum[tile.row[lane]] = top[lane] + __builtin_logf(total[lane]);
                total[lane] = 1 / total[lane];
            }
            over_keys(s, tile, value, s.value_width, weights, total, out);
        });
    }
}

// Threads share keys, so each adds into a zeroed copy of its own of `d_key` and `d_value`, `slots` rows long.
extern "C" void attend_backward(const Spans* spans, const float* query, const float* key, const float* value, const float* out,
                                const float* log_sum, const float* d_out, float* d_query, float* d_key, float* d_value, Index slots) {
    const Spans& s = *spans;
#pragma omp parallel num_threads(s.threads)
    {
        const Index copy = omp_get_thread_num() * slots * s.key_heads;
        Scratch<float> columns(rounded_up(most(s.width, s.value_width), PANEL) * PANEL);
        Scratch<float> scores((s.longest + ROWS) * PANEL), d_scores((s.longest + ROWS) * PANEL);
        for_my_tiles(s, [&](const Tile& tile) {
            scores_of(s, tile, query, key, columns, scores);
            to_columns(tile, d_out, s.value_width, 1, columns);
            per_key(s, tile, value, s.value_width, columns, d_scores);
            float sums[PANEL], mean[PANEL], scale[PANEL], *__restrict weights = scores, *__restrict slopes = d_scores;
            for (Index lane = 0; lane < PANEL; lane++) {
                const Index row = tile.row[lane];
                float dot = 0;
#pragma omp simd reduction(+ : dot)
                for (Index d = row * s.value_width; d < (row + 1) * s.value_width; d++) dot += out[d] * d_out[d];
                sums[lane] = log_sum[row], mean[lane] = dot, scale[lane] = s.scale;
            }
            for (Index k = 0; k < tile.seen; k++)
#pragma omp simd
                for (Index lane = 0; lane < PANEL; lane++) {
                    const float weight = weights[k * PANEL + lane] = exponential(weights[k * PANEL + lane] - sums[lane]);
                    slopes[k * PANEL + lane] = weight * (slopes[k * PANEL + lane] - mean[lane]);
                }
            over_keys(s, tile, key, s.width, slopes, scale, d_query);
            onto_keys(s, tile, query, s.width, s.scale, slopes, columns, d_key + copy * rounded_up(s.width, PANEL));
            onto_keys(s, tile, d_out, s.value_width, 1, weights, columns, d_value + copy * rounded_up(s.value_width, PANEL));
        });
    }
}

// For spans of one query each, which would leave a tile's lanes idle. Widths are multiples of PANEL.
template <class T>
void attend_last_of(const Spans& s, const T* query, const T* key, const T* value, T* out) {
    const Index group = s.heads / s.key_heads, room = rounded_up(s.longest, 4), early = 8;
#pragma omp parallel num_threads(s.threads)
    {
        Scratch<float> scores(group * room);
#pragma omp for collapse(2) schedule(dynamic)
        for (Index index = 0; index < s.count; index++)
            for (Index head = 0; head < s.key_heads; head++) {
                const Index *span = s.table + 4 * index, seen = least(span[1], s.window), *slots = s.paths + span[0] + span[1] - seen;
                const Index row = index * s.heads + head * group;
                auto key_at = [&](Index k) { return key + (slots[least(k, seen - 1)] * s.key_heads + head) * s.width; };
                auto value_at = [&](Index k) { return value + (slots[least(k, seen - 1)] * s.key_heads + head) * s.value_width; };
                for (Index k = 0; k < seen; k += 4) {
                    const T* keys[4];
                    UNROLLED for (int r = 0; r < 4; r++) {
                        keys[r] = key_at(k + r);
                        for (Index d = 0; d < s.width; d += 64 / sizeof(T)) __builtin_prefetch(key_at(k + r + early) + d);
                        for (Index d = 0; d < s.value_width; d += 64 / sizeof(T)) __builtin_prefetch(value_at(k + r) + d, 0, 2);
                    }
                    for (Index g = 0; g < group; g++) {
                        Vector sums[4] = {};
                        for (Index d = 0; d < s.width; d += LANES) {
                            const Vector part = load(query + (row + g) * s.width + d);
                            UNROLLED for (int r = 0; r < 4; r++) sums[r] += part * load(keys[r] + d);
                        }
                        UNROLLED for (int r = 0; r < 4; r++) scores[g * room + k + r] = sum_of(sums[r]);
                    }
                }
                for (Index g = 0; g < group; g++) {
                    float *weights = scores + g * room, top = -INFINITE, total = 0, scale = s.scale;
#pragma omp simd reduction(max : top)
                    for (Index k = 0; k < seen; k++) top = weights[k] > top ? weights[k] : top;
#pragma omp simd reduction(+ : total)
                    for (Index k = 0; k < seen; k++) total += weights[k] = exponential((weights[k] - top) * scale);
                    auto mix = [&](Index d, auto& sums) {
                        constexpr int COUNT = sizeof sums / sizeof(Vector);
                        for (Index k = 0; k < seen; k++) {
                            const T* part = value + (slots[k] * s.key_heads + head) * s.value_width + d;
                            UNROLLED for (int v = 0; v < COUNT; v++) sums[v] += weights[k] * load(part + v * LANES);
                        }
                        float plain[COUNT * LANES];
                        UNROLLED for (int v = 0; v < COUNT; v++) at(plain + v * LANES) = sums[v] / total;
                        for (int i = 0; i < COUNT * LANES; i++) out[(row + g) * s.value_width + d + i] = plain[i];
                    };
                    Index d = 0;
                    for (; d + 64 <= s.value_width && LANES >= 8; d += 64) { Vector sums[64 / LANES] = {}; mix(d, sums); }
                    for (; d < s.value_width; d += PANEL) { Vector sums[2] = {}; mix(d, sums); }
                }
            }
    }
}

extern "C" void attend_last(const Spans* spans, Index half, void* query, void* key, void* value, void* out) {
    if (half) attend_last_of(*spans, (BFloat16*)query, (BFloat16*)key, (BFloat16*)value, (BFloat16*)out);
    else attend_last_of(*spans, (float*)query, (float*)key, (float*)value, (float*)out);
}
