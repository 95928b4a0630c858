// The formulas of the optimizers. A product that is added to something uses __fmul_rn, which is
// never fused, so that the results have the same bits as those of cpu/optimizer.rs.

__device__ void apply_sgd(float &parameter, float gradient, float learning_rate) {
    parameter -= __fmul_rn(learning_rate, gradient);
}

__device__ void apply_momentum(float &parameter, float &velocity, float gradient,
                               float learning_rate, float momentum) {
    velocity = __fmul_rn(momentum, velocity) - __fmul_rn(learning_rate, gradient);
    parameter += velocity;
}
__device__ void apply_nesterov(float &parameter, float &velocity, float gradient,
                               float learning_rate, float momentum) {
    const float step = __fmul_rn(learning_rate, gradient);
    velocity = __fmul_rn(momentum, velocity - step);
    parameter += velocity - step;
}
// The part of a sparse momentum update that applies to all rows.
__device__ void apply_velocity(float &parameter, float &velocity, float scale, float momentum) {
    parameter += scale * velocity;
    velocity *= momentum;
}

__device__ void apply_adagrad(float &parameter, float &square_sum, float gradient,
                              float learning_rate, float epsilon) {
    square_sum += __fmul_rn(gradient, gradient);
    parameter -= learning_rate * gradient / (sqrtf(square_sum) + epsilon);
}

// `max_v` is the maximum of the bias-corrected `v`.
__device__ inline float update_moments(float &m, float &v, float &max_v, float gradient,
                                       float beta1_power, float beta2_power, float beta1,
                                       float beta2, float epsilon) {
    m = __fmul_rn(beta1, m) + __fmul_rn(1 - beta1, gradient);
    v = __fmul_rn(beta2, v) + __fmul_rn((1 - beta2) * gradient, gradient);
    max_v = fmaxf(max_v, v * (1 / (1 - beta2_power)));
    return m * (1 / (1 - beta1_power)) / (sqrtf(max_v) + epsilon);
}
__device__ inline void apply_direction(float &parameter, float direction, float learning_rate,
                                       float weight_decay) {
    apply_sgd(parameter, direction + __fmul_rn(weight_decay, parameter), learning_rate);
}
__device__ void apply_amsgrad(float &parameter, float &m, float &v, float &max_v, float gradient,
                              float beta1_power, float beta2_power, float beta1, float beta2,
                              float epsilon, float learning_rate, float weight_decay) {
    const float direction =
        update_moments(m, v, max_v, gradient, beta1_power, beta2_power, beta1, beta2, epsilon);
    apply_direction(parameter, direction, learning_rate, weight_decay);
}
__device__ void apply_adam(float &parameter, float &m, float &v, float gradient, float beta1_power,
                           float beta2_power, float beta1, float beta2, float epsilon,
                           float learning_rate, float weight_decay) {
    float max_v = 0;
    apply_amsgrad(parameter, m, v, max_v, gradient, beta1_power, beta2_power, beta1, beta2, epsilon,
                  learning_rate, weight_decay);
}
__device__ void advance_beta_powers(float &beta1_power, float &beta2_power, float beta1,
                                    float beta2) {
    beta1_power *= beta1;
    beta2_power *= beta2;
}

__device__ void compute_lamb_direction(float &direction, float &m, float &v, float gradient,
                                       float beta1_power, float beta2_power, float beta1,
                                       float beta2, float epsilon) {
    float max_v = 0;
    direction =
        update_moments(m, v, max_v, gradient, beta1_power, beta2_power, beta1, beta2, epsilon);
}
__device__ void apply_lamb_direction(float &parameter, float direction, float parameter_norm,
                                     float direction_norm, float learning_rate,
                                     float weight_decay) {
    const bool has_zero_norm = parameter_norm == 0 || direction_norm == 0;
    const float trust_ratio = has_zero_norm ? 1 : parameter_norm / direction_norm;
    apply_direction(parameter, direction, learning_rate * trust_ratio, weight_decay);
}

// These write the updated `parameter` to `output`.

__device__ void apply_sgd_to_slices(float &output, float parameter, float gradient,
                                    float learning_rate) {
    apply_sgd(output = parameter, gradient, learning_rate);
}
__device__ void apply_adagrad_to_slices(float &output, float &square_sum, float parameter,
                                        float gradient, float learning_rate, float epsilon) {
    apply_adagrad(output = parameter, square_sum, gradient, learning_rate, epsilon);
}
__device__ void apply_adam_to_slices(float &output, float &m, float &v, float parameter,
                                     float gradient, float beta1_power, float beta2_power,
                                     float beta1, float beta2, float epsilon, float learning_rate,
                                     float weight_decay) {
    apply_adam(output = parameter, m, v, gradient, beta1_power, beta2_power, beta1, beta2, epsilon,
               learning_rate, weight_decay);
}
__device__ void apply_amsgrad_to_slices(float &output, float &m, float &v, float &max_v,
                                        float parameter, float gradient, float beta1_power,
                                        float beta2_power, float beta1, float beta2, float epsilon,
                                        float learning_rate, float weight_decay) {
    apply_amsgrad(output = parameter, m, v, max_v, gradient, beta1_power, beta2_power, beta1, beta2,
                  epsilon, learning_rate, weight_decay);
}
