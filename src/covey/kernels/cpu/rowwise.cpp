// Fused layers, each in one pass over memory where torch makes several. Arithmetic is float32 throughout.
#include "common.h"

// A small input stays on one thread, since starting the others would cost more.
#define PARALLEL_ROWS _Pragma("omp parallel for schedule(static) num_threads(threads) if (rows * width > 30000)")

// output = input / rms(input) * (offset + weight), on [rows, width].
template <class T>
void rms_norm_typed(void* input, void* weight_, void* output, Index rows, Index width, float epsilon, float offset,
                    Index threads) {
    PARALLEL_ROWS for (Index row = 0; row < rows; row++) {
        const T *x = (T*)input + row * width, *weight = (T*)weight_;
        T* y = (T*)output + row * width;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (Index i = 0; i < width; i++) squares += float(x[i]) * x[i];
        const float factor = 1 / __builtin_sqrtf(squares / width + epsilon);
#pragma omp simd
        for (Index i = 0; i < width; i++) y[i] = x[i] * factor * (weight[i] + offset);
    }
}
EXPORT_TYPED(rms_norm,
             (Index bf16, void* x, void* weight, void* y, Index rows, Index width, double epsilon, double offset,
              Index threads),
             (x, weight, y, rows, width, epsilon, offset, threads))

// The gradients of `rms_norm`. `d_weights` [threads, width] starts at zero, and each thread adds to its own row.
template <class T>
void rms_norm_backward_typed(void* input, void* weight_, void* d_output, void* d_input, float* d_weights, Index rows,
                             Index width, float epsilon, float offset, Index threads) {
    PARALLEL_ROWS for (Index row = 0; row < rows; row++) {
        const T *x = (T*)input + row * width, *weight = (T*)weight_, *dy = (T*)d_output + row * width;
        T* dx = (T*)d_input + row * width;
        float squares = 0, dot = 0, *d_weight = d_weights + omp_get_thread_num() * width;
#pragma omp simd reduction(+ : squares, dot)
        for (Index i = 0; i < width; i++) squares += float(x[i]) * x[i], dot += dy[i] * (weight[i] + offset) * x[i];
        const float factor = 1 / __builtin_sqrtf(squares / width + epsilon), projection = dot * factor * factor / width;
#pragma omp simd
        for (Index i = 0; i < width; i++) {
            dx[i] = factor * (dy[i] * (weight[i] + offset) - x[i] * projection);
            d_weight[i] += dy[i] * factor * x[i];
        }
    }
}
EXPORT_TYPED(rms_norm_backward,
             (Index bf16, void* x, void* weight, void* dy, void* dx, float* d_weights, Index rows, Index width,
              double epsilon,
              double offset, Index threads),
             (x, weight, dy, dx, d_weights, rows, width, epsilon, offset, threads))

// out = silu(gate) * up, on [rows, width]. Given `d_out`, it also computes the gradients of both.
template <class T>
void silu_mul_typed(void* gates, void* ups, void* outs, void* d_outs, void* d_gates, void* d_ups, Index rows,
                    Index width, Index threads) {
    const T *gate = (T*)gates, *up = (T*)ups, *d_out = (T*)d_outs;
    T *out = (T*)outs, *d_gate = (T*)d_gates, *d_up = (T*)d_ups;
    PARALLEL_ROWS for (Index row = 0; row < rows; row++) {
        if (!d_out) {
#pragma omp simd
            for (Index i = row * width; i < (row + 1) * width; i++) out[i] = gate[i] / (1 + fast_exp(-gate[i])) * up[i];
            continue;
        }
#pragma omp simd
        for (Index i = row * width; i < (row + 1) * width; i++) {
            const float g = gate[i], u = up[i], d = d_out[i], sigmoid = 1 / (1 + fast_exp(-g));
            d_gate[i] = d * u * sigmoid * (1 + g * (1 - sigmoid));
            d_up[i] = d * g * sigmoid;
            out[i] = g * sigmoid * u;
        }
    }
}
EXPORT_TYPED(silu_mul,
             (Index bf16, void* gate, void* up, void* out, void* d_out, void* d_gate, void* d_up, Index rows,
              Index width, Index threads),
             (gate, up, out, d_out, d_gate, d_up, rows, width, threads))

// The rotary embedding of [rows, heads, head_dim], whose halves are paired. `backward` applies its transpose.
template <class T>
void rope_typed(void* input, void* cosines, void* sines, void* output, Index rows, Index heads, Index head_dim,
                Index backward, Index threads) {
    const Index width = heads * head_dim, half = head_dim / 2;
    const float sign = backward ? -1 : 1;
    PARALLEL_ROWS for (Index row = 0; row < rows; row++) {
        const T *cos = (T*)cosines + row * head_dim, *sin = (T*)sines + row * head_dim;
        const T *sin_low = backward ? sin + half : sin, *sin_high = backward ? sin : sin + half;
        for (Index start = row * width; start < (row + 1) * width; start += head_dim) {
            const T* x = (T*)input + start;
            T* y = (T*)output + start;
#pragma omp simd
            for (Index i = 0; i < half; i++) {
                y[i] = float(x[i]) * cos[i] - sign * x[half + i] * sin_low[i];
                y[half + i] = float(x[half + i]) * cos[half + i] + sign * x[i] * sin_high[i];
            }
        }
    }
}
EXPORT_TYPED(rope,
             (Index bf16, void* x, void* cos, void* sin, void* y, Index rows, Index heads, Index head_dim,
              Index backward, Index threads),
             (x, cos, sin, y, rows, heads, head_dim, backward, threads))

// exps [rows, width] = exp(scale * (logits - max)), perhaps in place. `stats` [rows, 3] gets max, sum and entropy.
extern "C" void softmax_stats(const float* logits, float* exps, float* stats, Index rows, Index width, double scale_,
                              Index threads) {
    const float scale = scale_;
    PARALLEL_ROWS for (Index row = 0; row < rows; row++) {
        const float* x = logits + row * width;
        float *y = exps + row * width, row_max = -INF;
#pragma omp simd reduction(max : row_max)
        for (Index i = 0; i < width; i++) row_max = x[i] > row_max ? x[i] : row_max;
        double row_sum = 0, moment = 0;
        for (Index start = 0; start < width; start += 1024) {  // one long float32 sum would lose its small terms
            float part = 0, part_moment = 0;
            const Index end = min_index(start + 1024, width);
#pragma omp simd reduction(+ : part, part_moment)
            for (Index i = start; i < end; i++) {
                const float exponent = (x[i] - row_max) * scale, e = fast_exp(exponent);
                y[i] = e, part += e, part_moment += e * (exponent < -100 ? -100 : exponent);
            }
            row_sum += part, moment += part_moment;
        }
        stats[3 * row] = row_max, stats[3 * row + 1] = row_sum,
            stats[3 * row + 2] = __builtin_log(row_sum) - moment / row_sum;
    }
}
