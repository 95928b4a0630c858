// The formulas of the initializers and of dropout.

__device__ void uniform(float &y, float low, float high, RngState rng) {
    y = low + (high - low) * sample_uniform(rng);
}
__device__ void normal(float &y, float mean, float stddev, RngState rng) {
    y = mean + stddev * sample_normal(rng, 0);
}
__device__ void truncated_normal(float &y, float mean, float stddev, RngState rng) {
    float z = sample_normal(rng, 0);
    for (unsigned attempt = 1; fabsf(z) > 2; attempt++) z = sample_normal(rng, attempt);
    y = mean + stddev * z;
}
// Marsaglia's rejection method for the tails of the normal distribution.
__device__ void reversed_truncated_normal(float &y, float mean, float stddev, RngState rng) {
    for (unsigned attempt = 0;; attempt += 2) {
        const float z = sqrtf(4 - 2 * logf(sample_uniform(rng, attempt)));
        const float signed_sample = 2 * sample_uniform(rng, attempt + 1) - 1;
        y = mean + stddev * copysignf(z, signed_sample);
        if (fabsf(signed_sample) * z <= 2) return;
    }
}
__device__ void gumbel(float &y, RngState rng) { y = -logf(-logf(sample_uniform(rng))); }
// With 64 random bits, the bias is negligible for any 32-bit range.
__device__ void uniform_integer(int &y, int low, unsigned range, RngState rng) {
    const u64 high_bits = generate_bits(rng, 0).values[rng.lane];
    y = low + __umul64hi(high_bits << 32 | generate_bits(rng, 1).values[rng.lane], range);
}
// The same values. It generates the low 32 bits only if they can carry into the result, which has
// the probability range / 2^32.
__device__ void small_uniform_integer(int &y, int low, unsigned range, RngState rng) {
    const unsigned high_bits = generate_bits(rng, 0).values[rng.lane];
    y = low + __umulhi(high_bits, range);
    if (high_bits * range > ~range) uniform_integer(y, low, range, rng);
}

__device__ void dropout_mask(float &y, float drop_probability, float scale, RngState rng) {
    y = sample_uniform(rng) > drop_probability ? scale : 0;
}
__device__ void dropout(float &y, float x, float drop_probability, float scale, RngState rng) {
    dropout_mask(y, drop_probability, scale, rng);
    y = apply_weight(y, x);
}
__device__ void apply_mask(float &y, float x, float mask) { y = apply_weight(mask, x); }
__device__ void dropout_gradient(float &dx, float y, float dy, float scale) {
    dx = y != 0 ? scale * dy : 0;
}
