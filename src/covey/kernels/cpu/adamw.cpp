// AdamW's step on 16-bit tensors, as `step_in_torch` in compact_adamw.py computes it.
#include "common.h"

namespace {

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

INLINE uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

}  // namespace

extern "C" void adamw(uint16_t* weight, int16_t* residual, const uint16_t* grad, uint16_t* mean, uint16_t* square,
                      Index count, Index number, double decay, double mean_rate, double square_rate, double step_size,
                      double square_scale, double eps, Index threads) {
#pragma omp parallel for simd schedule(static) num_threads(threads) if (parallel : count > 30000)
    for (Index i = 0; i < count; i++) {
        const float g = from_bits(uint32_t(grad[i]) << 16);
        float m = from_bits(uint32_t(mean[i]) << 16), v = from_bits(uint32_t(square[i]) << 16);
        m += (g - m) * float(mean_rate), v += (g * g - v) * float(square_rate);
        const float change = float(step_size) * m / (__builtin_sqrtf(v * float(square_scale)) + float(eps));
        const uint32_t bits = to_bits(from_bits((uint32_t(weight[i]) << 16) + residual[i]) * float(decay) - change);
        const uint32_t high = (bits + 0x7fff + (bits >> 16 & 1)) >> 16, dither = uint32_t(i + number) * 40503 & 0xffff;
        const int32_t low = bits - (high << 16);
        weight[i] = high, residual[i] = low > 0x7fff ? 0x7fff : low;
        mean[i] = (to_bits(m) + dither) >> 16, square[i] = (to_bits(v) + dither) >> 16;
    }
}
