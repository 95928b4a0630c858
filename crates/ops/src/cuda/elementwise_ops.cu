// The scalar functions that elementwise/kernels.cu applies. elementwise_ops.rs lists them.

// Integer arithmetic is unsigned, so that it wraps on overflow.
__device__ inline float to_wrapping(float x) { return x; }
template <class T> __device__ unsigned to_wrapping(T x) { return x; }

template <class T> __device__ void identity(T &y, T x) { y = x; }
template <class T> __device__ void negate(T &y, T x) { y = -to_wrapping(x); }
template <class T> __device__ void add(T &y, T a, T b) { y = to_wrapping(a) + to_wrapping(b); }
template <class T> __device__ void add_constant(T &y, T x, float addend) {
    constexpr bool is_integer = T(0.5f) == 0;
    add<T>(y, x, is_integer ? T(__float2ll_rz(addend)) : T(addend));
}
template <class T> __device__ void multiply(T &y, T a, T b) { y = to_wrapping(a) * to_wrapping(b); }
__device__ void scale_float(float &y, float x, float factor) { y = x * factor; }
__device__ void scale_integer(int &y, int x, int factor) { multiply(y, x, factor); }
__device__ void subtract(float &y, float a, float b) { y = a - b; }
__device__ void reverse_subtract(float &y, float a, float b) { y = b - a; }
__device__ void divide(float &y, float a, float b) { y = a / b; }
__device__ void divide_unless_zero(float &y, float a, float b) { y = b == 0 ? a : a / b; }
__device__ void reverse_divide(float &y, float divisor, float dividend) { y = dividend / divisor; }
__device__ void add_product(float &y, float a, float b, float scale) { y += a * b * scale; }
__device__ void scale_by_ratio(float &y, float divisor, float dividend) {
    y = y * dividend / divisor;
}
__device__ void zero(float &y) { y = 0; }
__device__ void arange(float &y, float start, float step, ElementIndex index) {
    y = start + double(step) * index.value;
}

__device__ void square_root(float &y, float x) { y = sqrtf(x); }
__device__ void reciprocal_square_root(float &y, float x) { y = rsqrtf(x); }
__device__ void exponential(float &y, float x) { y = expf(x); }
__device__ void sine(float &y, float x) { y = sinf(x); }
__device__ void cosine(float &y, float x) { y = cosf(x); }
__device__ void round_down(float &y, float x) { y = floorf(x); }
__device__ void sign(float &y, float x) { y = x > 0 ? 1 : x < 0 ? -1 : x; }
__device__ void absolute(float &y, float x) { y = fabsf(x); }
__device__ void absolute_gradient(float &dx, float x, float dy) {
    sign(dx, x);
    dx = apply_weight(dx, dy);
}
__device__ void logarithm(float &y, float x, float min_x) { y = logf(x < min_x ? min_x : x); }
__device__ void logarithm_gradient(float &dx, float x, float dy, float min_x) {
    dx = dy / (x < min_x ? min_x : x);
}
__device__ void power(float &y, float x, float exponent) { y = powf(x, exponent); }
__device__ void power_gradient(float &dx, float x, float dy, float exponent) {
    const float derivative = exponent == 2 ? x : exponent == 3 ? x * x : powf(x, exponent - 1);
    dx = apply_weight(exponent, derivative) * dy;
}
__device__ void reverse_power(float &y, float x, float base) { y = powf(base, x); }
__device__ void reverse_power_gradient(float &dx, float y, float dy, float base) {
    dx = apply_weight(y, logf(base)) * dy;
}

// Unlike fmaxf and fminf, these propagate NaN.
__device__ void maximum(float &y, float a, float b) { y = a > b || isnan(a) ? a : b; }
__device__ void minimum(float &y, float a, float b) { y = a < b || isnan(a) ? a : b; }
__device__ void clamp(float &y, float x, float low, float high) {
    maximum(y, x, low);
    minimum(y, y, high);
}
__device__ void where(float &y, float condition, float a, float b) { y = condition != 0 ? a : b; }
__device__ void masked_fill(float &y, float x, float mask, float value) {
    y = mask == 1 ? value : x;
}
__device__ void masked_copy(float &y, float x, int mask) { y = mask ? x : 0; }
__device__ void reaches_threshold(int &mask, float x, float threshold) {
    mask = fabsf(x) >= threshold;
}
// Bits 0, 1 and 2 of `orderings` select a < b, a == b and a > b, with an absolute tolerance.
__device__ void compare(float &y, float a, float b, int orderings) {
    const bool is_equal = a == b || fabsf(a - b) < 1e-6f;
    y = (orderings & (is_equal ? 2 : a < b ? 1 : a > b ? 4 : 0)) != 0;
}

__device__ void binary_step(float &y, float x) { y = x > 0; }
// A piecewise linear surrogate for the derivative of the step.
__device__ void binary_step_slope(float &y, float x) {
    maximum(y, 2 - 4 * fabsf(x), 0.4f);
    if (fabsf(x) > 1) y = 0;
}
__device__ void sigmoid(float &y, float x) { y = 1 / (1 + expf(-x)); }
__device__ void hyperbolic_tangent(float &y, float x) { y = tanhf(x); }
__device__ void hyperbolic_tangent_gradient(float &dx, float y, float dy) { dx = (1 - y * y) * dy; }
__device__ inline float get_normal_cdf(float x) { return 0.5f + 0.5f * erff(x * 0.70710678f); }
__device__ void gelu(float &y, float x) { y = apply_weight(get_normal_cdf(x), x); }
__device__ void gelu_gradient(float &dx, float x, float dy) {
    const float density = 0.39894228f * expf(-0.5f * x * x);
    dx = (get_normal_cdf(x) + apply_weight(density, x)) * dy;
}
__device__ void relu(float &y, float x) { y = x < 0 ? 0 : x; }
__device__ void relu_gradient(float &dx, float x, float dy) {
    dx = x > 0 ? dy : x < 0 ? 0 : dy / 2;
}
__device__ void leaky_relu(float &y, float x, float slope) { y = x < 0 ? slope * x : x; }
__device__ void leaky_relu_gradient(float &dx, float x, float dy, float slope) {
    dx = x < 0 ? slope * dy : dy;
}

__device__ void binary_cross_entropy(float &loss, float p, float label) {
    loss = -apply_weight(label, logf(p)) - apply_weight(1 - label, log1pf(-p));
}
__device__ void binary_cross_entropy_gradient(float &dp, float p, float label, float dloss) {
    dp = dloss * (apply_weight(1 - label, 1 / (1 - p)) - apply_weight(label, 1 / p));
}
__device__ void logit_cross_entropy(float &loss, float logit, float label) {
    loss = apply_weight(logit > 0 ? 1 - label : -label, logit) + log1pf(expf(-fabsf(logit)));
}
__device__ void logit_cross_entropy_gradient(float &dlogit, float logit, float label, float dloss) {
    sigmoid(dlogit, logit);
    dlogit = (dlogit - label) * dloss;
}

__device__ void add_scaled(float &y, float x, float scale) { y += scale * x; }
