// A linear layer for a few rows, as in decoding. The rows go in the vector lanes, and the weights stream past once.
#include "common.h"

namespace {

constexpr Index STRIP = 8 * ROWS;  // outputs that are transposed back into rows together

struct Matrix {
    const float* data;
    Index height, width;
};

// Adds rows `first`... of `matrix` times `panel`. Meanwhile it prefetches `lines` cache lines per 16 columns.
template <int WIDTH>
INLINE void add_product(Vector (&sums)[ROWS][WIDTH], Matrix matrix, Index first, const float* panel,
                        const float*& prefetch, int lines) {
    const float* rows[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++)
        rows[r] = matrix.data + min_index(first + r, matrix.height - 1) * matrix.width;
    auto scalar = [&](int r, Index k) { return rows[r][k]; };
    Index k = 0;
    for (; k + 16 <= matrix.width; k += 16) {
        for (int line = 0; line < lines; line++, prefetch += 16) __builtin_prefetch(prefetch, 0, 2);
        multiply(sums, scalar, panel, PANEL, k, k + 16);
    }
    multiply(sums, scalar, panel, PANEL, k, matrix.width);
}

template <int WIDTH>
void tile(Matrix weight, Matrix lora_b, Index first, const float* input, const float* low_rank, const float*& prefetch,
          int lines, float* out, Index stride) {
    Vector sums[ROWS][WIDTH] = {};
    add_product(sums, weight, first, input, prefetch, lines);
    if (lora_b.width) add_product(sums, lora_b, first, low_rank, prefetch, 0);
    store(sums, out, stride);
}

}  // namespace

// output [count, outputs] = input [count, inputs] weight^T + bias + scale * (input lora_a^T) lora_b^T.
// Without an adapter, rank is 0.
extern "C" void thin_linear(const float* input, const float* weight, const float* bias, const float* lora_a,
                            const float* lora_b, float* output, Index count, Index inputs, Index outputs, Index rank,
                            double scale, Index threads) {
    const Index panels = (count + PANEL - 1) / PANEL, padded = panels * PANEL, padded_rank = round_up(rank, ROWS);
    const int lines = (ROWS + panels - 1) / panels;
    Scratch<float> packed(padded * inputs), low_rank(padded * padded_rank);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (Index start = 0; start < inputs; start += 64)
            for (Index row = 0; row < padded; row++) {
                float* lane = packed + row / PANEL * PANEL * inputs + row % PANEL;
                const float* source = input + min_index(row, count - 1) * inputs;
                for (Index k = start; k < min_index(start + 64, inputs); k++) lane[k * PANEL] = source[k];
            }
        const float* prefetch = nullptr;
        if (rank) {
#pragma omp for collapse(2) schedule(static)
            for (Index panel = 0; panel < panels; panel++)
                for (Index first = 0; first < rank; first += ROWS) {
                    float* to = low_rank + (panel * padded_rank + first) * PANEL;
                    tile<2>({lora_a, rank, inputs}, {}, first, packed + panel * PANEL * inputs, nullptr, prefetch, 0,
                            to, PANEL);
                    for (Index i = 0; i < ROWS * PANEL; i++) to[i] *= float(scale);
                }
        }
        Scratch<float> strip(STRIP * padded);
#pragma omp for schedule(static) nowait
        for (Index start = 0; start < outputs; start += STRIP) {
            const Index height = min_index(STRIP, outputs - start);
            for (Index first = start; first < start + height; first += ROWS) {
                prefetch = weight + (first + ROWS) * inputs;
                for (Index panel = 0; panel < panels; panel++)
                    (count - panel * PANEL > LANES ? tile<2> : tile<1>)(
                        {weight, outputs, inputs}, {lora_b, outputs, rank}, first, packed + panel * PANEL * inputs,
                        low_rank + panel * PANEL * padded_rank, prefetch, lines,
                            strip + (first - start) * padded + panel * PANEL, padded);
            }
            for (Index row = 0; row < count; row++) {
                float* to = output + row * outputs + start;
                for (Index n = 0; n < height; n++) to[n] = strip[n * padded + row];
                if (bias) for (Index n = 0; n < height; n++) to[n] += bias[start + n];
            }
        }
    }
}
