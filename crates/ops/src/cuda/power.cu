// Integer powers, which are several times faster than powf.

__device__ inline float raise_to_power(float base, unsigned exponent) {
    float result = 1;
    // Without a loop for the common exponents, so that calls on several values can interleave.
#pragma unroll
    for (int bit = 0; bit < 3; bit++, base *= base, exponent /= 2)
        if (exponent & 1) result *= base;
    for (; exponent > 0; base *= base, exponent /= 2)
        if (exponent & 1) result *= base;
    return result;
}
