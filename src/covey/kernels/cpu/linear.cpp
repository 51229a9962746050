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
    WorkQueue strips(round_up(outputs, STRIP) / STRIP, threads);
#pragma omp parallel num_threads(threads)
    {
        // Each thread packs the whole input for itself, which takes less time than waiting for the others.
        Scratch<float> packed(padded * inputs), low_rank(padded * padded_rank), strip(STRIP * padded);
        for (Index start = 0; start < inputs; start += 128)
            for (Index row = 0; row < round_up(count, LANES); row += 4) {
                const float* rows[4];
                UNROLLED for (int r = 0; r < 4; r++) rows[r] = input + min_index(row + r, count - 1) * inputs + start;
                float* lanes = packed + (row / PANEL * inputs + start) * PANEL + row % PANEL;
                transpose(rows, min_index(128, inputs - start), lanes, PANEL);
            }
        auto tile_of = [&](Index panel) { return count - panel * PANEL > LANES ? tile<2> : tile<1>; };
        const float* prefetch = nullptr;
        for (Index panel = 0; panel < panels; panel++)
            for (Index first = 0; first < rank; first += ROWS) {
                float* to = low_rank + (panel * padded_rank + first) * PANEL;
                memset(to, 0, 4 * ROWS * PANEL);
                tile_of(panel)({lora_a, rank, inputs}, {}, first, packed + panel * PANEL * inputs, nullptr, prefetch, 0,
                               to, PANEL);
                for (Index i = 0; i < ROWS * PANEL; i++) to[i] *= float(scale);
            }
        strips.run([&](Index index) {
            const Index start = index * STRIP, height = min_index(STRIP, outputs - start);
            for (Index first = start; first < start + height; first += ROWS) {
                for (Index row = (first - start) / ROWS; row < count; row += STRIP / ROWS)
                    for (Index n = 0; n < height; n += 16) __builtin_prefetch(output + row * outputs + start + n, 1, 2);
                prefetch = weight + (first + ROWS) * inputs;
                for (Index panel = 0; panel < panels; panel++)
                    tile_of(panel)({weight, outputs, inputs}, {lora_b, outputs, rank}, first,
                                   packed + panel * PANEL * inputs, low_rank + panel * PANEL * padded_rank, prefetch,
                                   lines, strip + (first - start) * padded + panel * PANEL, padded);
            }
            float* to = output + start;
            const Index whole_rows = count / 4 * 4, whole = height / 4 * 4;
            for (Index row = 0; row < whole_rows; row += 4)
                for (Index n = 0; n < whole; n += 4) {
                    const float* from = strip + n * padded + row;
                    transpose({from, from + padded, from + 2 * padded, from + 3 * padded}, 4, to + row * outputs + n,
                              outputs);
                }
            for (Index row = 0; row < count; row++)
                for (Index n = row < whole_rows ? whole : 0; n < height; n++) to[row * outputs + n] = strip[n * padded + row];
            for (Index row = 0; bias && row < count; row++)
                for (Index n = 0; n < height; n++) to[row * outputs + n] += bias[start + n];
        });
    }
}
