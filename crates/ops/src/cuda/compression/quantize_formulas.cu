// Conversions between float32 values and integer codes of type T: value = code * scale + offset.

template <class T> struct CodeRange {
    static constexpr i64 SIZE = 1ll << 8 * sizeof(T);
    static constexpr float MIN = T(-1) < T(0) ? -SIZE / 2 : 0, MAX = MIN + (SIZE - 1);
};

// Rounds up if the fraction is at least the threshold. Adding a random number before `floorf` would
// round the sum, and so bias large codes. NaN gives code 0.
template <class T>
__device__ void round_ratio(T &code, float ratio, bool is_stochastic, RngState rng) {
    const float sample = sample_uniform(rng), threshold = is_stochastic ? sample : 0.5f;
    const float number = CodeRange<T>::MIN < 0 && ratio != ratio ? 0 : ratio;
    const float clamped = fminf(fmaxf(number, CodeRange<T>::MIN), CodeRange<T>::MAX);
    // Adding 1.5 * 2^23 leaves the floor in the low bits, and is faster than two conversions.
    const float shifted = __fadd_rd(clamped, 0x1.8p23f);
    code = __float_as_int(shifted + (clamped - (shifted - 0x1.8p23f) >= threshold ? 1.f : 0.f));
}

template <class T>
__device__ void quantize(T &code, float x, float scale, float offset, bool is_stochastic,
                         RngState rng) {
    round_ratio(code, (x - offset) / scale, is_stochastic, rng);
}

// `quantize` for elements that share a scale, and so its reciprocal. One correction by the
// remainder rounds the quotient as a division does. `factor` keeps the reciprocal finite.
template <class T>
__device__ void quantize_uniformly(T &code, float x, float scale, float offset, bool is_stochastic,
                                   RngState rng) {
    const float factor = fabsf(scale) < 0x1p-64f ? 0x1p64f : 1;
    const float dividend = (x - offset) * factor, divisor = scale * factor;
    const float reciprocal = 1 / divisor, estimate = dividend * reciprocal;
    const float ratio = fmaf(fmaf(-estimate, divisor, dividend), reciprocal, estimate);
    round_ratio(code, ratio == ratio ? ratio : estimate, is_stochastic, rng);
}

template <class T> __device__ void dequantize(float &y, T code, float scale, float offset) {
    y = fmaf(code, scale, offset);
}

// Rounds half up, to a code in [-bound, bound). NaN stays NaN.
__device__ inline float round_to_code(float x, float bound) {
    const float lower = floorf(x);
    return x <= -bound ? -bound : x >= bound - 1 ? bound - 1 : lower + (x - lower >= 0.5f);
}

__device__ void round_and_rescale(float &y, float x, float scale, float bound, float offset) {
    y = fmaf(round_to_code(x, bound), scale, offset);
}

__device__ void round_and_rescale_gradient(float &dscale, float x, float bound) {
    dscale = round_to_code(x, bound) - (-bound < x && x < bound - 1 ? x : 0);
}
