// A general matrix product, for CPUs that torch's BLAS is not tuned for.
#include "common.h"

namespace {

// A packed block of the right matrix stays in the second-level cache. A transposed left matrix is packed again for each
// block, so then blocks are wide. Otherwise they are deep, so that the output is revisited less often.
constexpr Index DEEP_K = 576, DEEP_N = 96, WIDE_K = 288, WIDE_N = 288;
constexpr Index BLOCK_M = 8 * ROWS;  // rows of the left matrix that are packed together, if it is transposed

// The size of the fewest equal parts, of at most `limit`, that cover `count`.
INLINE Index even_part(Index count, Index limit) {
    const Index parts = round_up(count, limit) / limit;
    return round_up(count, parts) / parts;
}

struct Operand {
    const float* data;
    Index row_stride, col_stride;  // one of them is 1
};

void pack_right(Operand b, Index k0, Index depth, Index first, Index block_n, float* __restrict to) {
    if (b.col_stride == 1) {
        for (Index k = 0; k < depth; k++) {
            const float* row = b.data + (k0 + k) * b.row_stride + first;
            for (Index j = 0; j < block_n; j += 16) __builtin_prefetch(row + 8 * b.row_stride + j);
            Index j = 0;
            for (; j + PANEL <= block_n; j += PANEL) memcpy(to + j * depth + k * PANEL, row + j, 4 * PANEL);
            if (j < block_n)
                for (Index lane = 0; lane < PANEL; lane++)
                    to[j * depth + k * PANEL + lane] = row[min_index(j + lane, block_n - 1)];
        }
        return;
    }
    for (Index j = 0; j < round_up(block_n, PANEL); j += 4) {
        const float* columns[4];
        UNROLLED for (int c = 0; c < 4; c++)
            columns[c] = b.data + (first + min_index(j + c, block_n - 1)) * b.col_stride + k0;
        float* lanes = to + j / PANEL * PANEL * depth + j % PANEL;
        for (Index k = 0; k < depth; k += 16) {
            UNROLLED for (int c = 0; c < 4; c++) __builtin_prefetch(columns[c] + 8 * b.col_stride + k);
            transpose({columns[0] + k, columns[1] + k, columns[2] + k, columns[3] + k}, min_index(16, depth - k),
                      lanes + k * PANEL, PANEL);
        }
    }
}

void pack_left(Operand a, Index k0, Index depth, Index first, Index height, float* __restrict to) {
    for (Index k = 0; k < depth; k++) {
        const float* column = a.data + (k0 + k) * a.col_stride + first;
        for (Index i = 0; i <= BLOCK_M; i += 16) __builtin_prefetch(column + BLOCK_M + i, 0, 2);
        if (height == BLOCK_M)
            UNROLLED for (Index i = 0; i < BLOCK_M; i += ROWS) memcpy(to + i * depth + k * ROWS, column + i, 4 * ROWS);
        else for (Index i = 0; i < BLOCK_M; i++)
            to[i / ROWS * ROWS * depth + k * ROWS + i % ROWS] = column[min_index(i, height - 1)];
    }
}

// Multiplies some rows of the left matrix by a packed block. `next`, if set, is the first of the rows to prefetch.
template <class Scalar>
INLINE void multiply_block(Scalar scalar, const float* next, Index row_stride, const float* block, Index depth,
                           Index height, Index block_n, float* out, Index stride, bool add) {
    for (Index j = 0; j < block_n; j += PANEL) {
        UNROLLED for (int r = 0; r < ROWS; r++) __builtin_prefetch(out + r * stride + j + PANEL - 1, 1);
        if (next && j < ROWS * PANEL)
            for (Index k = 0; k < depth; k += 16) __builtin_prefetch(next + j / PANEL * row_stride + k, 0, 2);
        Vector sums[ROWS][2] = {};
        multiply(sums, scalar, block + j * depth, PANEL, 0, depth);
        if (height == ROWS && j + PANEL <= block_n) {
            if (add)
                UNROLLED for (int r = 0; r < ROWS; r++)
                    UNROLLED for (int w = 0; w < 2; w++) sums[r][w] += load(out + r * stride + j + w * LANES);
            store(sums, out + j, stride);
            continue;
        }
        float edge[ROWS * PANEL];
        store(sums, edge, PANEL);
        for (Index r = 0; r < height; r++)
            for (Index lane = 0; lane < min_index(PANEL, block_n - j); lane++)
                out[r * stride + j + lane] = edge[r * PANEL + lane] + (add ? out[r * stride + j + lane] : 0);
    }
}

}  // namespace

// Whether `matmul` is faster than torch's. MKL, which torch uses on x86, picks its best kernels only on Intel's CPUs.
extern "C" Index beats_blas() {
#if defined(__x86_64__) && defined(__FMA__)
    __builtin_cpu_init();
    return __builtin_cpu_is("amd") != 0;
#endif
    return 0;
}

// out [height, width] = left [height, inner] times right [inner, width]. With `add`, it is added to `out`.
extern "C" void matmul(const float* left, const float* right, float* out, Index height, Index width, Index inner,
                       Index left_row_stride, Index left_col_stride, Index right_row_stride, Index right_col_stride,
                       Index add, Index threads) {
    const Operand a = {left, left_row_stride, left_col_stride}, b = {right, right_row_stride, right_col_stride};
    const bool is_deep = a.col_stride == 1;
    const Index depth = even_part(inner, is_deep ? DEEP_K : WIDE_K);
    const Index block_n = round_up(even_part(width, is_deep ? DEEP_N : WIDE_N), PANEL);
    // Several pieces for each thread, so that a slow thread takes fewer.
    // A piece covers all of `inner`, so the result does not depend on the number of threads.
    const Index wanted = 3 * threads;
    const Index blocks = round_up(width, block_n) / block_n;
    const Index slabs = max_index(1, min_index(round_up(wanted, blocks) / blocks, height / 192));
    const Index slab = round_up(round_up(height, slabs) / slabs, BLOCK_M);
#pragma omp parallel num_threads(threads)
    {
        Scratch<float> block(depth * block_n), band(depth * BLOCK_M);
#pragma omp for schedule(dynamic) nowait
        for (Index piece = 0; piece < blocks * slabs; piece++) {
            const Index first = piece / slabs * block_n, n = min_index(block_n, width - first);
            const Index top = piece % slabs * slab, bottom = min_index(top + slab, height);
            for (Index k0 = 0; k0 < inner; k0 += depth) {
                const Index k_count = min_index(depth, inner - k0);
                pack_right(b, k0, k_count, first, n, block);
                for (Index i = top; i < bottom; i += ROWS) {
                    float* to = out + i * width + first;
                    const Index m = min_index(ROWS, bottom - i);
                    if (a.col_stride == 1) {
                        const float* rows[ROWS];
                        UNROLLED for (int r = 0; r < ROWS; r++)
                            rows[r] = a.data + (i + min_index(r, m - 1)) * a.row_stride + k0;
                        multiply_block([&](int r, Index k) { return rows[r][k]; }, rows[0] + ROWS * a.row_stride,
                                       a.row_stride, block, k_count, m, n, to, width, add || k0);
                    } else {
                        if (i % BLOCK_M == 0) pack_left(a, k0, k_count, i, min_index(BLOCK_M, bottom - i), band);
                        const float* rows = band + i % BLOCK_M * k_count;
                        multiply_block([&](int r, Index k) { return rows[k * ROWS + r]; }, nullptr, 0, block, k_count,
                                       m, n, to, width, add || k0);
                    }
                }
            }
        }
    }
}
