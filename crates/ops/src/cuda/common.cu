// Definitions for all operator kernels. `kernel_source!` prepends this file to each of the others.

typedef unsigned long long u64;
typedef long long i64;

#define FLOAT_INFINITY __int_as_float(0x7f800000)
#define GRID_STRIDE_LOOP(i, count)                                                                 \
    for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < (count);                          \
         i += u64(gridDim.x) * blockDim.x)

// For a grid that covers all items. A loop would keep its invariants in registers.
__device__ inline u64 get_thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Starts to load `address` into the L2 cache. The callers' distances suit Hopper's large one.
__device__ inline void prefetch(const void *address) {
#if __CUDA_ARCH__ >= 900
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Mirrors the struct in divisor.rs.
struct Divisor {
    u64 value, magic;
    unsigned shift;

    // Replaces `n` with the quotient and returns the remainder.
    __device__ u64 divmod(u64 &n) const {
        const u64 quotient = (__umul64hi(n, magic) + n) >> shift, remainder = n - quotient * value;
        n = quotient;
        return remainder;
    }
    // The same for `n` below 2^31, at a third of the cost.
    __device__ unsigned divmod(unsigned &n) const {
        const unsigned quotient = (__umulhi(n, unsigned((magic - 1) >> 32) + 1) + n) >> shift;
        const unsigned remainder = n - quotient * unsigned(value);
        n = quotient;
        return remainder;
    }
};

// V consecutive elements, which one instruction loads or stores.
template <int V, class T = float> struct alignas(sizeof(T) * V) Pack {
    T values[V];

    Pack() = default;
    __device__ Pack(T value) {
        for (int j = 0; j < V; j++) values[j] = value;
    }
    template <class F> __device__ Pack map(F f) const {
        Pack result;
        for (int j = 0; j < V; j++) result.values[j] = f(values[j]);
        return result;
    }
    template <class F> __device__ Pack zip(Pack other, F f) const {
        for (int j = 0; j < V; j++) other.values[j] = f(values[j], other.values[j]);
        return other;
    }
    template <class F> __device__ T reduce(F f) const {
        T result = values[0];
        for (int j = 1; j < V; j++) result = f(result, values[j]);
        return result;
    }
    __device__ Pack operator+(Pack b) const {
        return zip(b, [](T x, T y) { return x + y; });
    }
    __device__ Pack operator-(Pack b) const {
        return zip(b, [](T x, T y) { return x - y; });
    }
    __device__ Pack operator*(Pack b) const {
        return zip(b, [](T x, T y) { return x * y; });
    }
};

// Returns weight * value, or 0 if `weight` is 0, even where `value` is infinite or NaN.
__device__ inline float apply_weight(float weight, float value) {
    return weight == 0 ? 0 : weight * value;
}
