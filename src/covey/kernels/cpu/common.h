// Types and helpers of the CPU kernels. They use the vector extensions of GCC and Clang, and so build for any CPU.
#pragma once
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
constexpr int ROWS = 6, PANEL = 2 * LANES;  // a tile of twelve accumulators fits in sixteen registers
constexpr float INF = __builtin_inff();

using Index = int64_t;
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#if defined(__clang__)
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a < b){__VA_ARGS__})
#endif

struct BFloat16 {
    uint16_t bits;
    BFloat16(float value) {
        uint32_t wide;
        memcpy(&wide, &value, 4);
        bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
    operator float() const {
        uint32_t wide = uint32_t(bits) << 16;
        float value;
        memcpy(&value, &wide, 4);
        return value;
    }
};

// Exports `name`, which calls `name_typed` for bfloat16 if its argument `bf16` is set, and otherwise for float32.
#define EXPORT_TYPED(name, parameters, arguments) \
    extern "C" void name parameters { bf16 ? name##_typed<BFloat16> arguments : name##_typed<float> arguments; }

// An aligned buffer that is freed at the end of its scope.
template <class T>
struct Scratch {
    T* data;
    explicit Scratch(Index count) : data((T*)aligned_alloc(64, (count * sizeof(T) / 64 + 1) * 64)) {}
    ~Scratch() { free(data); }
    operator T*() const { return data; }
};

INLINE Index min_index(Index a, Index b) { return a < b ? a : b; }
INLINE Index max_index(Index a, Index b) { return a > b ? a : b; }
INLINE Index round_up(Index count, Index unit) { return (count + unit - 1) / unit * unit; }
INLINE Vector& at(float* address) { return *(Vector*)address; }
INLINE Vector load(const float* address) { return *(const Vector*)address; }

INLINE Vector load(const BFloat16* address) {
    typedef uint16_t Narrow __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    typedef uint32_t Wide __attribute__((vector_size(4 * LANES)));
    return (Vector)(__builtin_convertvector(*(const Narrow*)address, Wide) << 16);
}

// to[c * stride + r] = rows[r][c], for four rows and four columns.
INLINE void transpose4(Quad a, Quad b, Quad c, Quad d, float* to, Index stride) {
    const Quad ab = SHUFFLE(a, b, 0, 4, 1, 5), ab_high = SHUFFLE(a, b, 2, 6, 3, 7);
    const Quad cd = SHUFFLE(c, d, 0, 4, 1, 5), cd_high = SHUFFLE(c, d, 2, 6, 3, 7);
    *(Quad*)to = SHUFFLE(ab, cd, 0, 1, 4, 5);
    *(Quad*)(to + stride) = SHUFFLE(ab, cd, 2, 3, 6, 7);
    *(Quad*)(to + 2 * stride) = SHUFFLE(ab_high, cd_high, 0, 1, 4, 5);
    *(Quad*)(to + 3 * stride) = SHUFFLE(ab_high, cd_high, 2, 3, 6, 7);
}

// to[k * stride + r] = rows[r][k], for four rows and `count` columns.
INLINE void transpose(const float* const (&rows)[4], Index count, float* to, Index stride) {
    Index k = 0;
    for (; k + 4 <= count; k += 4) {
        auto quad = [&](int r) { return *(const Quad*)(rows[r] + k); };
        transpose4(quad(0), quad(1), quad(2), quad(3), to + k * stride, stride);
    }
    for (; k < count; k++) UNROLLED for (int r = 0; r < 4; r++) to[k * stride + r] = rows[r][k];
}

// Hands out the items of a loop. Each thread goes through a range of its own, and then helps with the others'.
struct WorkQueue {
    struct alignas(64) Range { Index next, end; };
    Scratch<Range> ranges;
    Index threads;
    WorkQueue(Index count, Index threads) : ranges(threads), threads(threads) {
        for (Index t = 0; t < threads; t++) ranges[t] = {count * t / threads, count * (t + 1) / threads};
    }
    template <class Work>
    inline __attribute__((always_inline)) void run(Work work) {
        for (Index turn = 0; turn < threads; turn++) {
            Range& range = ranges[(omp_get_thread_num() + turn) % threads];
            while (__atomic_load_n(&range.next, __ATOMIC_RELAXED) < range.end)
                if (Index item = __atomic_fetch_add(&range.next, 1, __ATOMIC_RELAXED); item < range.end) work(item);
        }
    }
};

// exp(x) within two units in the last place, and zero below -87. It has no branches, so loops over it vectorise.
INLINE float fast_exp(float x) {
    const float magic = 12582912.0f;  // adding it rounds to a whole number, which lands in the low bits
    float shifted = (x > 88.0f ? 88.0f : x) * 1.44269504089f + magic, whole = shifted - magic;
    float r = (x > 88.0f ? 88.0f : x) - whole * 0.693359375f + whole * 2.12194440e-4f, series = 1.0f / 5040;
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    UNROLLED for (float term : terms) series = series * r + term;
    uint32_t bits;
    memcpy(&bits, &shifted, 4);
    bits = (bits + 127) << 23;
    float power;
    memcpy(&power, &bits, 4);
    return x < -87.0f ? 0.0f : series * power;
}

// sums[r] += the sum over k of scalar(r, k) * panel[k]. Scalars are broadcast straight from memory, so that
// operand needs no packing.
template <int WIDTH, class Scalar>
INLINE void multiply(Vector (&sums)[ROWS][WIDTH], Scalar scalar, const float* panel, Index stride, Index from,
                     Index to) {
    _Pragma("GCC unroll 4") for (Index k = from; k < to; k++) {
        Vector column[WIDTH];
        UNROLLED for (int w = 0; w < WIDTH; w++) column[w] = load(panel + k * stride + w * LANES);
        UNROLLED for (int r = 0; r < ROWS; r++) {
            float value = scalar(r, k);
            UNROLLED for (int w = 0; w < WIDTH; w++) sums[r][w] += value * column[w];
        }
    }
}

template <int WIDTH>
INLINE void store(Vector (&sums)[ROWS][WIDTH], float* to, Index stride) {
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int w = 0; w < WIDTH; w++) at(to + r * stride + w * LANES) = sums[r][w];
}
