// Types and device functions shared by the sparse kernels.
//
// Every argument struct has a twin in args.rs, and all of its fields are 64 bits wide. The template
// parameters K, I and V are the key, index and value types.

typedef unsigned __int128 u128;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;
template <class T> struct Complex { T re, im; };
typedef Complex<f32> complex64;
typedef Complex<f64> complex128;

enum Format { CSR, CSC, COO, ROWS };
enum IndexType { F32, I32, I64 };

constexpr u32 BLOCK_SIZE = 256, ITEMS_PER_THREAD = 8, TILE_SIZE = BLOCK_SIZE * ITEMS_PER_THREAD;

#define FOR_GRID_STRIDE(i, count)                                                                  \
    for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < (count);                          \
         i += u64(gridDim.x) * blockDim.x)

__device__ u32 get_warp_start() { return threadIdx.x / 32 * 32 * ITEMS_PER_THREAD; }
__device__ u64 get_tile_start() { return u64(blockIdx.x) * TILE_SIZE; }
__device__ u32 get_tile_len(u64 count) {
    return min(count - min(count, get_tile_start()), u64(TILE_SIZE));
}

template <class T> __device__ T add(T a, T b) { return a + b; }
template <class T> __device__ Complex<T> add(Complex<T> a, Complex<T> b) {
    return {a.re + b.re, a.im + b.im};
}

// These intrinsics are never fused into an FMA, which would round differently from the CPU.
__device__ f32 mul(f32 a, f32 b) { return __fmul_rn(a, b); }
__device__ f64 mul(f64 a, f64 b) { return __dmul_rn(a, b); }
template <class T> __device__ Complex<T> mul(Complex<T> a, Complex<T> b) {
    return {mul(a.re, b.re) - mul(a.im, b.im), mul(a.re, b.im) + mul(a.im, b.re)};
}

// A negative or non-integer index converts to a value above every extent.
__device__ u64 to_u64(i32 index) { return index; }
__device__ u64 to_u64(i64 index) { return index; }
__device__ u64 to_u64(f32 id) { return f32(__float2ull_rz(id)) == id ? __float2ull_rz(id) : ~0ull; }

__device__ void store_index(void *array, u64 index_type, u64 i, u64 value) {
    if (index_type == I32) static_cast<int *>(array)[i] = value;
    else if (index_type == I64) static_cast<u64 *>(array)[i] = value;
    else static_cast<f32 *>(array)[i] = value;
}

template <class K> __device__ u64 get_minor_index(K key, u64 minor_bits) {
    return u64(key) & ((1ull << minor_bits) - 1);
}

template <class K> __device__ K shuffle_key(K key, u32 source_lane) {
    if constexpr (sizeof(K) <= 8) return __shfl_sync(~0u, key, source_lane);
    else
        return K(shuffle_key(u64(key >> 64), source_lane)) << 64 |
               shuffle_key(u64(key), source_lane);
}

// `partition_point` as a 32-ary search. All lanes of the warp call it with the same arguments.
template <class F> __device__ u64 warp_partition_point(u64 low, u64 high, F predicate) {
    while (low < high) {
        const u64 step = (high - low + 31) / 32, probe = low + get_lane() * step;
        const u32 true_count = __popc(__ballot_sync(~0u, probe < high && predicate(probe)));
        high = min(high, low + true_count * step);
        if (true_count) low += (true_count - 1) * step + 1;
    }
    return low;
}
