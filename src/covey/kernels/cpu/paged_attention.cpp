// Attention for a decode step, over the KV cache. A row's result does not depend on the others in the batch.
#include "common.h"

namespace {

constexpr int QUERIES = 3, COLUMNS = 4;  // heads, and keys or vectors of a value, whose sums are held in registers

// The keys or the values of one KV head that one row attends to.
template <class T>
struct Rows {
    const T* data;
    const Index* slots;
    Index count, stride, dim;
    const T* operator[](Index k) const { return data + slots[min_index(k, count - 1)] * stride; }
    __attribute__((always_inline)) void prefetch(Index k) const {  // GCC drops a call that only prefetches
        for (Index d = 0; d < dim; d += 64 / sizeof(T)) __builtin_prefetch((*this)[k] + d, 0, 2);
    }
};

INLINE Quad fold(Vector vector) {
    Quad parts[LANES / 4];
    memcpy(parts, &vector, sizeof vector);
    UNROLLED for (int part = 1; part < LANES / 4; part++) parts[0] += parts[part];
    return parts[0];
}

// logits[q * stride + k] = queries[q] . keys[k]. Meanwhile it prefetches `later`.
template <int COUNT, class T>
void dot_keys(const T* queries, Rows<T> keys, const Rows<T>* later, float* logits, Index stride) {
    const Index whole = keys.dim / LANES * LANES;
    for (Index k = 0; k < keys.count; k += COLUMNS) {
        const T* key[COLUMNS];
        UNROLLED for (int c = 0; c < COLUMNS; c++) {
            key[c] = keys[k + c];
            if (later) later->prefetch(k + c);
        }
        Vector sums[COUNT][COLUMNS] = {};
        for (Index d = 0; d < whole; d += LANES) {
            Vector query[COUNT];
            UNROLLED for (int q = 0; q < COUNT; q++) query[q] = load(queries + q * keys.dim + d);
            UNROLLED for (int c = 0; c < COLUMNS; c++) {
                const Vector part = load(key[c] + d);
                UNROLLED for (int q = 0; q < COUNT; q++) sums[q][c] += query[q] * part;
            }
        }
        UNROLLED for (int q = 0; q < COUNT; q++) {
            Quad parts[4];
            transpose4(fold(sums[q][0]), fold(sums[q][1]), fold(sums[q][2]), fold(sums[q][3]), (float*)parts, 4);
            *(Quad*)(logits + q * stride + k) = (parts[0] + parts[2]) + (parts[1] + parts[3]);
        }
        for (Index d = whole; d < keys.dim; d++)
            for (int q = 0; q < COUNT; q++)
                for (int c = 0; c < COLUMNS; c++)
                    logits[q * stride + k + c] += float(queries[q * keys.dim + d]) * key[c][d];
    }
}

// Turns logits into exponentials in place. Returns one over their sum, which includes the sink.
float exponentiate(float* __restrict logits, Index count, float scale, float cap, float sink) {
    float row_max = sink, row_sum = 0;
    for (Index k = 0; cap && k < count; k++) logits[k] = __builtin_tanhf(logits[k] * scale / cap);
    const float factor = cap ? cap : scale;
#pragma omp simd reduction(max : row_max)
    for (Index k = 0; k < count; k++) {
        const float logit = logits[k] *= factor;
        row_max = logit > row_max ? logit : row_max;
    }
#pragma omp simd reduction(+ : row_sum)
    for (Index k = 0; k < count; k++) row_sum += logits[k] = fast_exp(logits[k] - row_max);
    return 1 / (row_sum + fast_exp(sink - row_max));
}

// out[q] = factors[q] * the sum over k of probs[q * stride + k] * values[k], for WIDTH vectors from dimension `d` on.
template <int COUNT, int WIDTH, class T>
INLINE void sum_values(const float* probs, Index stride, const float* factors, Rows<T> values, Index d,
                       const Rows<T>* later, T* out) {
    Vector sums[COUNT][WIDTH] = {};
    for (Index k = 0; k < values.count; k++) {
        if (later) later->prefetch(k);
        const T* value = values.data + values.slots[k] * values.stride + d;
        UNROLLED for (int w = 0; w < WIDTH; w++) {
            const Vector part = load(value + w * LANES);
            UNROLLED for (int q = 0; q < COUNT; q++) sums[q][w] += probs[q * stride + k] * part;
        }
    }
    UNROLLED for (int q = 0; q < COUNT; q++) {
        float plain[WIDTH * LANES];
        UNROLLED for (int w = 0; w < WIDTH; w++) at(plain + w * LANES) = sums[q][w] * factors[q];
        for (int i = 0; i < WIDTH * LANES; i++) out[q * values.dim + d + i] = plain[i];
    }
}

// Attends COUNT query heads. With `next_keys`, it prefetches their values and then those keys.
template <int COUNT, class T>
void attend_heads(const T* queries, Rows<T> keys, Rows<T> values, const Rows<T>* next_keys, const float* sinks,
                  float scale, float cap, float* logits, T* out) {
    const Index stride = round_up(keys.count, COLUMNS);
    dot_keys<COUNT>(queries, keys, next_keys ? &values : nullptr, logits, stride);
    float factors[COUNT];
    for (int q = 0; q < COUNT; q++)
        factors[q] = exponentiate(logits + q * stride, keys.count, scale, cap, sinks ? sinks[q] : -INF);
    Index d = 0;
    for (; d + COLUMNS * LANES <= values.dim; d += COLUMNS * LANES)
        sum_values<COUNT, COLUMNS>(logits, stride, factors, values, d, d ? nullptr : next_keys, out);
    for (; d + LANES <= values.dim; d += LANES)
        sum_values<COUNT, 1, T>(logits, stride, factors, values, d, nullptr, out);
    for (; d < values.dim; d++)
        for (int q = 0; q < COUNT; q++) {
            float sum = 0;
            for (Index k = 0; k < values.count; k++) sum += logits[q * stride + k] * values[k][d];
            out[q * values.dim + d] = sum * factors[q];
        }
}

}  // namespace

// Stores `key` and `value` at `targets` in the caches at `addresses`, and attends. The rest is as in `PagedBatch`.
template <class T>
void paged_attention_typed(void* query, void* key, void* value, void* out, void* const* addresses, const Index* slots,
                           const Index* starts, const Index* positions, const Index* targets, const float* sinks,
                           Index rows, Index heads, Index dim, Index kv_heads, Index value_dim, Index window,
                           float scale, float cap, Index threads) {
    T *keys = (T*)addresses[0], *values = (T*)addresses[1];
    const Index group = heads / kv_heads, width = kv_heads * dim, value_width = kv_heads * value_dim;
    Index longest = 0;
    for (Index row = 0; row < rows; row++) {
        memcpy(keys + targets[row] * width, (T*)key + row * width, sizeof(T) * width);
        memcpy(values + targets[row] * value_width, (T*)value + row * value_width, sizeof(T) * value_width);
        longest = max_index(longest, positions[row] + 1);
    }
    auto visible = [&](const T* cache, Index size, Index task) {
        const Index row = task / kv_heads, length = positions[row] + 1, count = min_index(length, window);
        return Rows<T>{cache + task % kv_heads * size, slots + starts[row] + length - count, count, kv_heads * size, size};
    };
    WorkQueue tasks(rows * kv_heads, threads);
#pragma omp parallel num_threads(threads)
    {
        Scratch<float> logits(QUERIES * round_up(longest, COLUMNS));
        tasks.run([&](Index task) {
            const Rows<T> next_keys = visible(keys, dim, min_index(task + 1, rows * kv_heads - 1));
            for (Index first = 0; first < group; first += QUERIES) {
                const Index left = group - first, head = task * group + first;
                (left == 1 ? attend_heads<1, T> : left == 2 ? attend_heads<2, T> : attend_heads<QUERIES, T>)(
                    (T*)query + head * dim, visible(keys, dim, task), visible(values, value_dim, task),
                    first ? nullptr : &next_keys, sinks ? sinks + head % heads : nullptr, scale, cap, logits,
                    (T*)out + head * value_dim);
            }
        });
    }
}
EXPORT_TYPED(paged_attention,
             (Index bf16, void* query, void* key, void* value, void* out, void* const* addresses, const Index* slots,
              const Index* starts, const Index* positions, const Index* targets, const float* sinks, Index rows,
              Index heads, Index dim, Index kv_heads, Index value_dim, Index window, double scale, double cap,
              Index threads),
             (query, key, value, out, addresses, slots, starts, positions, targets, sinks, rows, heads, dim, kv_heads,
              value_dim, window, scale, cap, threads))
