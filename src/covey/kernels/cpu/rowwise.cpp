// Layers that torch would compute in several passes over memory, in one. Arithmetic is float32 throughout.
#include "common.h"

// Starting the other threads costs more than a little work does.
#define ROW_BY_ROW _Pragma("omp parallel for schedule(static) num_threads(threads) if (rows * width > 30000)")

template <class T>
void norm_of(void* input, void* weight_, void* output, Index rows, Index width, float epsilon, float offset, Index threads) {
    ROW_BY_ROW for (Index row = 0; row < rows; row++) {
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
EXPORT_TYPED(norm, (Index half, void* x, void* weight, void* y, Index rows, Index width, double epsilon, double offset, Index threads),
             (x, weight, y, rows, width, epsilon, offset, threads))

// `d_weights` has a zeroed row for each thread.
template <class T>
void norm_backward_of(void* input, void* weight_, void* d_output, void* d_input, float* d_weights, Index rows, Index width,
                      float epsilon, float offset, Index threads) {
    ROW_BY_ROW for (Index row = 0; row < rows; row++) {
        const T *x = (T*)input + row * width, *weight = (T*)weight_, *dy = (T*)d_output + row * width;
        T* dx = (T*)d_input + row * width;
        float squares = 0, dot = 0, *d_weight = d_weights + omp_get_thread_num() * width;
#pragma omp simd reduction(+ : squares, dot)
        for (Index i = 0; i < width; i++) squares += float(x[i]) * x[i], dot += dy[i] * (weight[i] + offset) * x[i];
        const float factor = 1 / __builtin_sqrtf(squares / width + epsilon), pull = dot * factor * factor / width;
#pragma omp simd
        for (Index i = 0; i < width; i++) {
            dx[i] = factor * (dy[i] * (weight[i] + offset) - x[i] * pull);
            d_weight[i] += dy[i] * factor * x[i];
        }
    }
}
EXPORT_TYPED(norm_backward,
             (Index half, void* x, void* weight, void* dy, void* dx, float* d_weights, Index rows, Index width, double epsilon,
              double offset, Index threads),
             (x, weight, dy, dx, d_weights, rows, width, epsilon, offset, threads))

// silu(gate) * up. Given `d_out`, it also gives the gradients of both.
template <class T>
void gate_of(void* gates, void* ups, void* outs, void* d_outs, void* d_gates, void* d_ups, Index rows, Index width, Index threads) {
    const T *gate = (T*)gates, *up = (T*)ups, *d_out = (T*)d_outs;
    T *out = (T*)outs, *d_gate = (T*)d_gates, *d_up = (T*)d_ups;
    ROW_BY_ROW for (Index row = 0; row < rows; row++) {
        if (!d_out) {
#pragma omp simd
            for (Index i = row * width; i < (row + 1) * width; i++) out[i] = gate[i] / (1 + exponential(-gate[i])) * up[i];
            continue;
        }
#pragma omp simd
        for (Index i = row * width; i < (row + 1) * width; i++) {
            const float g = gate[i], u = up[i], d = d_out[i], sigmoid = 1 / (1 + exponential(-g));
            d_gate[i] = d * u * sigmoid * (1 + g * (1 - sigmoid));
            d_up[i] = d * g * sigmoid;
            out[i] = g * sigmoid * u;
        }
    }
}
EXPORT_TYPED(gate, (Index half, void* gate, void* up, void* out, void* d_out, void* d_gate, void* d_up, Index rows, Index width, Index threads),
             (gate, up, out, d_out, d_gate, d_up, rows, width, threads))

// The rotary embedding of [rows, heads, size], whose halves are paired. `backward` applies its transpose.
template <class T>
void rotate_of(void* input, void* cosines, void* sines, void* output, Index rows, Index heads, Index size, Index backward, Index threads) {
    const Index width = heads * size, half = size / 2;
    const float sign = backward ? -1 : 1;
    ROW_BY_ROW for (Index row = 0; row < rows; row++) {
        const T *cos = (T*)cosines + row * size, *sin = (T*)sines + row * size;
        const T *low = backward ? sin + half : sin, *high = backward ? sin : sin + half;
        for (Index start = row * width; start < (row + 1) * width; start += size) {
            const T* x = (T*)input + start;
            T* y = (T*)output + start;
#pragma omp simd
            for (Index i = 0; i < half; i++) {
                y[i] = float(x[i]) * cos[i] - sign * x[half + i] * low[i];
                y[half + i] = float(x[half + i]) * cos[half + i] + sign * x[i] * high[i];
            }
        }
    }
}
EXPORT_TYPED(rotate, (Index half, void* x, void* cos, void* sin, void* y, Index rows, Index heads, Index size, Index backward, Index threads),
             (x, cos, sin, y, rows, heads, size, backward, threads))

// weights = exp(scale * (logits - their largest)), perhaps in place. `facts` gets that largest, the total and the entropy.
extern "C" void weigh(const float* logits, float* weights, float* facts, Index rows, Index width, double scale_, Index threads) {
    const float scale = scale_;
    ROW_BY_ROW for (Index row = 0; row < rows; row++) {
        const float* x = logits + row * width;
        float *y = weights + row * width, top = -INFINITE;
#pragma omp simd reduction(max : top)
        for (Index i = 0; i < width; i++) top = x[i] > top ? x[i] : top;
        double total = 0, moment = 0;
        for (Index start = 0; start < width; start += 1024) {  // one long float32 sum would lose its small terms
            float part = 0, part_moment = 0;
            const Index end = least(start + 1024, width);
#pragma omp simd reduction(+ : part, part_moment)
            for (Index i = start; i < end; i++) {
                const float exponent = (x[i] - top) * scale, weight = exponential(exponent);
                y[i] = weight, part += weight, part_moment += weight * (exponent < -100 ? -100 : exponent);
            }
            total += part, moment += part_moment;
        }
        facts[3 * row] = top, facts[3 * row + 1] = total, facts[3 * row + 2] = __builtin_log(total) - moment / total;
    }
}
