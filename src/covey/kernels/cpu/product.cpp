// A general matrix product, for CPUs that torch's BLAS is not tuned for.
#include "common.h"

namespace {

constexpr Index DEPTH = 320, BREADTH = 192;  // a packed block of the right matrix stays in the second-level cache
constexpr Index BAND = 8 * ROWS;  // rows of the left matrix that are packed together, if it is transposed

struct Operand {
    const float* data;
    Index down, across;  // strides, of which one is 1
};

void pack_right(Operand b, Index k0, Index depth, Index first, Index breadth, float* __restrict to) {
    if (b.across == 1) {
        for (Index k = 0; k < depth; k++) {
            const float* row = b.data + (k0 + k) * b.down + first;
            for (Index j = 0; j < breadth; j += 16) __builtin_prefetch(row + 8 * b.down + j);
            Index j = 0;
            for (; j + PANEL <= breadth; j += PANEL) memcpy(to + j * depth + k * PANEL, row + j, 4 * PANEL);
            if (j < breadth)
                for (Index lane = 0; lane < PANEL; lane++) to[j * depth + k * PANEL + lane] = row[least(j + lane, breadth - 1)];
        }
        return;
    }
    for (Index j = 0; j < rounded_up(breadth, PANEL); j += 4) {
        const float* columns[4];
        UNROLLED for (int c = 0; c < 4; c++) columns[c] = b.data + (first + least(j + c, breadth - 1)) * b.across + k0;
        float* lanes = to + j / PANEL * PANEL * depth + j % PANEL;
        for (Index k = 0; k < depth; k++) {
            if (k % 16 == 0) UNROLLED for (int c = 0; c < 4; c++) __builtin_prefetch(columns[c] + 8 * b.across + k);
            UNROLLED for (int c = 0; c < 4; c++) lanes[k * PANEL + c] = columns[c][k];
        }
    }
}

void pack_left(Operand a, Index k0, Index depth, Index first, Index height, float* __restrict to) {
    for (Index k = 0; k < depth; k++) {
        const float* column = a.data + (k0 + k) * a.across + first;
        for (Index i = 0; i <= BAND; i += 16) __builtin_prefetch(column + BAND + i, 0, 2);
        if (height == BAND) UNROLLED for (Index i = 0; i < BAND; i += ROWS) memcpy(to + i * depth + k * ROWS, column + i, 4 * ROWS);
        else for (Index i = 0; i < BAND; i++) to[i / ROWS * ROWS * depth + k * ROWS + i % ROWS] = column[least(i, height - 1)];
    }
}

// Some rows of the left matrix times a packed block. `next` is the first of the rows that will follow, if worth fetching.
template <class Scalar>
INLINE void times_block(Scalar scalar, const float* next, Index down, const float* block, Index depth, Index height, Index breadth,
                        float* out, Index stride, bool add) {
    for (Index j = 0; j < breadth; j += PANEL) {
        UNROLLED for (int r = 0; r < ROWS; r++) __builtin_prefetch(out + r * stride + j + PANEL - 1, 1);
        if (next && j < ROWS * PANEL)
            for (Index k = 0; k < depth; k += 16) __builtin_prefetch(next + j / PANEL * down + k, 0, 2);
        Vector sums[ROWS][2] = {};
        multiply(sums, scalar, block + j * depth, PANEL, 0, depth);
        if (height == ROWS && j + PANEL <= breadth) {
            if (add) UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int w = 0; w < 2; w++) sums[r][w] += load(out + r * stride + j + w * LANES);
            store(sums, out + j, stride);
            continue;
        }
        float edge[ROWS * PANEL];
        store(sums, edge, PANEL);
        for (Index r = 0; r < height; r++)
            for (Index lane = 0; lane < least(PANEL, breadth - j); lane++) out[r * stride + j + lane] = edge[r * PANEL + lane] + (add ? out[r * stride + j + lane] : 0);
    }
}

}  // namespace

// MKL, which torch uses on x86, chooses its best kernels only on Intel's processors.
extern "C" Index outruns_blas() {
#if defined(__x86_64__) && defined(__FMA__)
    __builtin_cpu_init();
    return __builtin_cpu_is("amd") != 0;
#endif
    return 0;
}

// out [height, width] = left right, or with `add` that much more
extern "C" void product(const float* left, const float* right, float* out, Index height, Index width, Index inner, Index left_down,
                        Index left_across, Index right_down, Index right_across, Index add, Index threads) {
    const Operand a = {left, left_down, left_across}, b = {right, right_down, right_across};
    const Index depth = rounded_up(inner, rounded_up(inner, DEPTH) / DEPTH) / (rounded_up(inner, DEPTH) / DEPTH);
    // Several pieces for each thread, so that a slow thread takes fewer. A piece covers all of `inner`, so the result is the same.
    const Index wanted = 3 * threads, breadth = width >= wanted * BREADTH || (a.across != 1 && height >= 2 * BREADTH) ? BREADTH : BREADTH / 2;
    const Index blocks = rounded_up(width, breadth) / breadth, slabs = most(1, least(rounded_up(wanted, blocks) / blocks, height / 192));
    const Index slab = rounded_up(rounded_up(height, slabs) / slabs, BAND);
#pragma omp parallel num_threads(threads)
    {
        Scratch<float> block(depth * breadth), band(depth * BAND);
#pragma omp for schedule(dynamic) nowait
        for (Index piece = 0; piece < blocks * slabs; piece++) {
            const Index first = piece / slabs * breadth, wide = least(breadth, width - first);
            const Index top = piece % slabs * slab, bottom = least(top + slab, height);
            for (Index k0 = 0; k0 < inner; k0 += depth) {
                const Index deep = least(depth, inner - k0);
                pack_right(b, k0, deep, first, wide, block);
                for (Index i = top; i < bottom; i += ROWS) {
                    float* to = out + i * width + first;
                    const Index high = least(ROWS, bottom - i);
                    if (a.across == 1) {
                        const float* rows[ROWS];
                        UNROLLED for (int r = 0; r < ROWS; r++) rows[r] = a.data + (i + least(r, high - 1)) * a.down + k0;
                        times_block([&](int r, Index k) { return rows[r][k]; }, rows[0] + ROWS * a.down, a.down, block, deep, high, wide, to, width, add || k0);
                    } else {
                        if (i % BAND == 0) pack_left(a, k0, deep, i, least(BAND, bottom - i), band);
                        const float* rows = band + i % BAND * deep;
                        times_block([&](int r, Index k) { return rows[k * ROWS + r]; }, nullptr, 0, block, deep, high, wide, to, width, add || k0);
                    }
                }
            }
        }
    }
}
