//! The general formulas, which are in `elementwise_ops.cu`.

use super::elementwise::define_ops;

define_ops! {
    "elementwise_ops.cu";
    IDENTITY<T> = identity<1, 1, 0>: [T, T];
    NEGATE<T> = negate<1, 1, 0>: [T, T];
    ADD<T> = add<1, 2, 0>: [T, T, T];
    ADD_CONSTANT<T> = add_constant<1, 1, 1>: [T, T];
    MULTIPLY<T> = multiply<1, 2, 0>: [T, T, T];
    MULTIPLY_BY_CONSTANT = scale_float<1, 1, 1>;
    MULTIPLY_BY_INTEGER = scale_integer<1, 1, 0, 1>: [I32, I32];
    SUBTRACT = subtract<1, 2, 0>;
    SUBTRACT_FROM_CONSTANT = reverse_subtract<1, 1, 1>;
    DIVIDE = divide<1, 2, 0>;
    DIVIDE_UNLESS_ZERO = divide_unless_zero<1, 2, 0>;
    DIVIDE_CONSTANT_BY = reverse_divide<1, 1, 1>;
    ADD_PRODUCT = add_product<1, 2, 1>;
    SCALE_BY_RATIO = scale_by_ratio<1, 1, 1>;
    ZERO = zero<1, 0, 0>;
    ARANGE = arange<1, 0, 2>;

    SQRT = square_root<1, 1, 0>;
    RSQRT = reciprocal_square_root<1, 1, 0>;
    EXP = exponential<1, 1, 0>;
    SIN = sine<1, 1, 0>;
    COS = cosine<1, 1, 0>;
    FLOOR = round_down<1, 1, 0>;
    SIGN = sign<1, 1, 0>;
    ABS = absolute<1, 1, 0>;
    ABS_GRADIENT = absolute_gradient<1, 2, 0>;
    LOG = logarithm<1, 1, 1>;
    LOG_GRADIENT = logarithm_gradient<1, 2, 1>;
    POWER = power<1, 1, 1>;
    POWER_GRADIENT = power_gradient<1, 2, 1>;
    POWER_OF_CONSTANT = reverse_power<1, 1, 1>;
    POWER_OF_CONSTANT_GRADIENT = reverse_power_gradient<1, 2, 1>;

    MAXIMUM = maximum<1, 2, 0>;
    MINIMUM = minimum<1, 2, 0>;
    CLAMP = clamp<1, 3, 0>;
    CLAMP_TO_CONSTANTS = clamp<1, 1, 2>;
    WHERE = where<1, 3, 0>;
    WHERE_OR_CONSTANT = where<1, 2, 1>;
    MASKED_FILL = masked_fill<1, 2, 1>;
    MASKED_COPY = masked_copy<1, 2, 0>: [F32, F32, I32];
    REACHES_THRESHOLD = reaches_threshold<1, 2, 0>: [I32, F32, F32];
    COMPARE = compare<1, 2, 0, 1>;
    COMPARE_WITH_CONSTANT = compare<1, 1, 1, 1>;

    BINARY_STEP = binary_step<1, 1, 0>;
    BINARY_STEP_SLOPE = binary_step_slope<1, 1, 0>;
    SIGMOID = sigmoid<1, 1, 0>;
    TANH = hyperbolic_tangent<1, 1, 0>;
    TANH_GRADIENT = hyperbolic_tangent_gradient<1, 2, 0>;
    GELU = gelu<1, 1, 0>;
    GELU_GRADIENT = gelu_gradient<1, 2, 0>;
    RELU = relu<1, 1, 0>;
    RELU_GRADIENT = relu_gradient<1, 2, 0>;
    LEAKY_RELU = leaky_relu<1, 1, 1>;
    LEAKY_RELU_GRADIENT = leaky_relu_gradient<1, 2, 1>;

    BINARY_CROSS_ENTROPY = binary_cross_entropy<1, 2, 0>;
    BINARY_CROSS_ENTROPY_GRADIENT = binary_cross_entropy_gradient<1, 3, 0>;
    LOGIT_CROSS_ENTROPY = logit_cross_entropy<1, 2, 0>;
    LOGIT_CROSS_ENTROPY_GRADIENT = logit_cross_entropy_gradient<1, 3, 0>;

    ADD_SCALED = add_scaled<1, 1, 1>;
}
