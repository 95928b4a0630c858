// The elementwise functions that go with reductions.

// The subgradient at 0 is 0.
__device__ void norm_gradient(float &dx, float x, float norm, float dnorm, unsigned order) {
    const float magnitude = raise_to_power(fabsf(x) / norm, order - 1);
    dx = x == 0 || norm == 0 ? 0 : (x < 0 ? -magnitude : magnitude) * dnorm;
}

__device__ void is_magnitude_below(float &flag, float x, float threshold) {
    flag = fabsf(x) < threshold;
}
