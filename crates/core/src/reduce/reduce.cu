// The reduction kernel: reads every source once and writes every target once.
// It follows the rules of element.rs; `ReduceArgs` mirrors the struct in gpu.rs.

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
// float8.rs explains the constants.
template <u32 MANTISSA_BITS> struct Float8 {
    static constexpr u32 SHIFT = 23 - MANTISSA_BITS, BIAS = (1 << (6 - MANTISSA_BITS)) - 1;
    static constexpr u32 BIAS_DIFFERENCE = (127 - BIAS) << 23;
    static constexpr u32 MIN_NORMAL_BITS = BIAS_DIFFERENCE + (1 << 23);
    static constexpr u32 SUBNORMAL_OFFSET = MIN_NORMAL_BITS + (SHIFT << 23);
    static constexpr u32 OVERFLOW = MANTISSA_BITS == 3 ? 0x7f : 0x7c;
    u8 bits;
};
typedef Float8<3> f8e4m3;
typedef Float8<2> f8e5m2;
template <class T> struct Complex { T re, im; };
typedef Complex<f32> complex64;
typedef Complex<f64> complex128;

template <class T> __device__ T widen(T x) { return x; }
template <class T> __device__ void narrow(T &result, T x) { result = x; }
__device__ f32 widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
__device__ void narrow(bf16 &result, f32 x) {
    const u32 bits = __float_as_uint(x);
    result.bits = (x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
__device__ f32 widen(f16 x) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}
__device__ void narrow(f16 &result, f32 x) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
}
template <u32 M> __device__ f32 widen(Float8<M> x) {
    typedef Float8<M> F;
    const u32 code = x.bits & 0x7f;
    f32 magnitude = __uint_as_float((code << F::SHIFT) + F::BIAS_DIFFERENCE);
    if (code < 1 << M)
        magnitude = __uint_as_float(F::SUBNORMAL_OFFSET + code) - __uint_as_float(F::SUBNORMAL_OFFSET);
    if (code >= F::OVERFLOW) magnitude = __uint_as_float(code == 0x7c ? 0x7f800000 : 0x7fc00000);
    return x.bits & 0x80 ? -magnitude : magnitude;
}
template <u32 M> __device__ void narrow(Float8<M> &result, f32 x) {
    typedef Float8<M> F;
    const u32 bits = __float_as_uint(x) & 0x7fffffff;
    const u32 rounded = bits + (1 << (F::SHIFT - 1)) - 1 + (bits >> F::SHIFT & 1);
    const f32 shifted = __fadd_rn(fabsf(x), __uint_as_float(F::SUBNORMAL_OFFSET));
    const u32 code = bits < F::MIN_NORMAL_BITS ? __float_as_uint(shifted) - F::SUBNORMAL_OFFSET
                                               : (rounded - F::BIAS_DIFFERENCE) >> F::SHIFT;
    result.bits = (__float_as_uint(x) >> 24 & 0x80) | (x != x ? 0x7f : min(code, +F::OVERFLOW));
}

// Integers go through u64, whose overflow is defined. The intrinsics are never fused into an FMA.
template <class T> __device__ T add(T a, T b) { return T(u64(a) + u64(b)); }
template <class T> __device__ T multiply(T a, T b) { return T(u64(a) * u64(b)); }
__device__ f32 add(f32 a, f32 b) { return __fadd_rn(a, b); }
__device__ f64 add(f64 a, f64 b) { return __dadd_rn(a, b); }
__device__ f32 multiply(f32 a, f32 b) { return __fmul_rn(a, b); }
__device__ f64 multiply(f64 a, f64 b) { return __dmul_rn(a, b); }
template <class T> __device__ Complex<T> multiply(Complex<T> a, Complex<T> b) {
    return {add(multiply(a.re, b.re), -multiply(a.im, b.im)),
            add(multiply(a.re, b.im), multiply(a.im, b.re))};
}

// The accumulator of an average. Integer sums do not wrap for fewer than 2^31 sources.
struct Sum128 { u64 low; i64 high; };
template <class T> __device__ i64 widen_for_average(T x) { return x; }
__device__ Sum128 widen_for_average(i64 x) { return {u64(x), x >> 63}; }
__device__ Sum128 widen_for_average(u64 x) { return {x, 0}; }
__device__ f32 widen_for_average(f16 x) { return widen(x); }
__device__ f32 widen_for_average(bf16 x) { return widen(x); }
template <u32 M> __device__ f32 widen_for_average(Float8<M> x) { return widen(x); }
__device__ f32 widen_for_average(f32 x) { return x; }
__device__ f64 widen_for_average(f64 x) { return x; }
__device__ Sum128 add(Sum128 a, Sum128 b) {
    const u64 low = a.low + b.low;
    return {low, a.high + b.high + (low < a.low)};
}

// Stores total / count in `result`. Integers round toward zero.
template <class T> __device__ void store_average(T &result, f32 total, u32 count) {
    narrow(result, total / f32(count));
}
__device__ void store_average(f64 &result, f64 total, u32 count) { result = total / f64(count); }
template <class T> __device__ void store_average(T &result, i64 total, u32 count) {
    result = total == i32(total) ? T(i32(total) / i32(count)) : T(total / i64(count));
}
template <class T> __device__ void store_average(T &result, Sum128 total, u32 count) {
    const bool is_negative = total.high < 0;
    const u64 low = is_negative ? -total.low : total.low;
    const u64 high = is_negative ? ~total.high + (low == 0) : total.high;
    // Long division of the magnitude in base 2^32; high < count, so `upper` does not overflow.
    const u64 upper = high << 32 | low >> 32;
    const u64 quotient = (upper / count << 32) + (upper % count << 32 | u32(low)) / count;
    result = T(is_negative ? -quotient : quotient);
}

enum ReduceOp {
    Sum, Prod, Max, Min, Avg, LogicalAnd, BitAnd, LogicalOr, BitOr, LogicalXor, BitXor,
    Scale,   // only in `ReduceArgs::op`
    Dynamic  // stands for `ReduceArgs::op`, which is not Avg or Scale
};

template <ReduceOp OP, class T> __device__ auto to_accumulator(T x) {
    if constexpr (OP == Avg) return widen_for_average(x);
    else return widen(x);
}

template <ReduceOp OP, class T> __device__ T combine(T a, T b) {
    if constexpr (OP == Prod) return multiply(a, b);
    else if constexpr (OP == Max) return b > a || b != b ? b : a;
    else if constexpr (OP == Min) return b < a || b != b ? b : a;
    else if constexpr (OP == LogicalAnd) return a && b;
    else if constexpr (OP == LogicalOr) return a || b;
    else if constexpr (OP == LogicalXor) return !a != !b;
    else if constexpr (OP == BitAnd) return a & b;
    else if constexpr (OP == BitOr) return a | b;
    else if constexpr (OP == BitXor) return a ^ b;
    else return add(a, b);
}

template <class T> __device__ T combine_dynamic(ReduceOp op, T a, T b) {
    if constexpr (T(1) / 2 == 0) {
        if (op == LogicalAnd) return combine<LogicalAnd>(a, b);
        if (op == LogicalOr) return combine<LogicalOr>(a, b);
        if (op == LogicalXor) return combine<LogicalXor>(a, b);
        if (op == BitAnd) return combine<BitAnd>(a, b);
        if (op == BitOr) return combine<BitOr>(a, b);
        if (op == BitXor) return combine<BitXor>(a, b);
    }
    if (op == Max) return combine<Max>(a, b);
    if (op == Min) return combine<Min>(a, b);
    return op == Prod ? combine<Prod>(a, b) : combine<Sum>(a, b);
}

constexpr int MAX_KERNEL_BUFFERS = 64;

struct ReduceArgs {
    u64 byte_count;
    u64 source_stride;  // if not 0, source i is at sources[0] + i * source_stride
    u32 source_count, target_count;
    u64 address_bits;  // the OR of all addresses, which tells their common alignment
    const u32 *skip_flag;  // if not null, nothing is accessed once it holds skip_value
    u32 skip_value, skip_stride;
    u32 dtype_index;  // this and `op` are for `reduce_generic`
    ReduceOp op;
    f64 factor;  // for `scale`
    const char *sources[MAX_KERNEL_BUFFERS];
    char *targets[MAX_KERNEL_BUFFERS];
};

constexpr u32 REPLICA_COUNT = 256;

// The flag is in host memory. A cached load crosses the bus once for each multiprocessor.
__device__ bool is_skipped(const ReduceArgs &args) {
    u32 multiprocessor;
    asm("mov.u32 %0, %%smid;" : "=r"(multiprocessor));
    const u32 index = multiprocessor % REPLICA_COUNT * (args.skip_stride / sizeof(u32));
    return args.skip_flag && args.skip_flag[index] == args.skip_value;
}

template <class T, int N, int ALIGN> struct alignas(ALIGN) Pack { T lanes[N]; };

template <class T, ReduceOp OP, int N, int ALIGN>
__device__ void reduce_pack(const ReduceArgs &args, u64 offset) {
    typedef Pack<T, N, ALIGN> PackType;
    auto load = [&](u32 i) {
        const char *source =
            args.source_stride ? args.sources[0] + i * args.source_stride : args.sources[i];
        return *reinterpret_cast<const PackType *>(source + offset);
    };
    PackType pack = load(0);
    decltype(to_accumulator<OP>(T())) total[N];
#pragma unroll
    for (int k = 0; k < N; k++) total[k] = to_accumulator<OP>(pack.lanes[k]);
#pragma unroll (N > 1 ? 4 : 1)
    for (u32 i = 1; i < args.source_count; i++) {
        const PackType next = load(i);
#pragma unroll
        for (int k = 0; k < N; k++) {
            const auto value = to_accumulator<OP>(next.lanes[k]);
            if constexpr (OP == Dynamic) total[k] = combine_dynamic(args.op, total[k], value);
            else total[k] = combine<OP>(total[k], value);
        }
    }
#pragma unroll
    for (int k = 0; k < N; k++) {
        if constexpr (OP == Avg) store_average(pack.lanes[k], total[k], args.source_count);
        else narrow(pack.lanes[k], total[k]);
    }
#pragma unroll (N > 1 ? 4 : 1)
    for (u32 i = 0; i < args.target_count; i++)
        *reinterpret_cast<PackType *>(args.targets[i] + offset) = pack;
}

template <class T, ReduceOp OP>
__global__ void reduce(const __grid_constant__ ReduceArgs args) {
    if (is_skipped(args)) return;
    const u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const u64 thread_count = u64(gridDim.x) * blockDim.x;
    const u64 packed_bytes = args.address_bits % 16 ? 0 : args.byte_count / 16 * 16;
    for (u64 offset = thread * 16; offset < packed_bytes; offset += thread_count * 16)
        reduce_pack<T, OP, 16 / sizeof(T), 16>(args, offset);
    for (u64 offset = packed_bytes + thread * sizeof(T); offset < args.byte_count;
         offset += thread_count * sizeof(T))
        reduce_pack<T, OP, 1, alignof(T)>(args, offset);
}

// Copies the whole words from byte `start` on, and returns the offset after the last one.
template <class Word> __device__ u64 copy_words(const ReduceArgs &args, u64 start) {
    if (args.address_bits % sizeof(Word)) return start;
    const u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const u64 stride = u64(gridDim.x) * blockDim.x * sizeof(Word);
    const u64 end = args.byte_count / sizeof(Word) * sizeof(Word);
    for (u64 offset = start + thread * sizeof(Word); offset < end; offset += stride) {
        const Word word = *reinterpret_cast<const Word *>(args.sources[0] + offset);
        for (u32 i = 0; i < args.target_count; i++)
            *reinterpret_cast<Word *>(args.targets[i] + offset) = word;
    }
    return end;
}

// Copies source 0 to every target, in the widest words that the addresses allow.
__global__ void copy_to_targets(const __grid_constant__ ReduceArgs args) {
    if (is_skipped(args)) return;
    u64 offset = copy_words<uint4>(args, 0);
    offset = copy_words<u32>(args, offset);
    offset = copy_words<u16>(args, offset);
    copy_words<u8>(args, offset);
}

// Scales the whole packs from byte `start` on, and returns the offset after the last one.
template <class T, int N> __device__ u64 scale_packs(const ReduceArgs &args, u64 start) {
    typedef Pack<T, N, N * sizeof(T)> PackType;
    if (args.address_bits % sizeof(PackType)) return start;
    const u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const u64 stride = u64(gridDim.x) * blockDim.x * sizeof(PackType);
    const u64 end = args.byte_count / sizeof(PackType) * sizeof(PackType);
    const decltype(widen(T())) factor = args.factor;
    for (u64 offset = start + thread * sizeof(PackType); offset < end; offset += stride) {
        PackType pack = *reinterpret_cast<const PackType *>(args.sources[0] + offset);
#pragma unroll
        for (int k = 0; k < N; k++) narrow(pack.lanes[k], multiply(widen(pack.lanes[k]), factor));
        *reinterpret_cast<PackType *>(args.targets[0] + offset) = pack;
    }
    return end;
}

template <class T> __global__ void scale(const __grid_constant__ ReduceArgs args) {
    scale_packs<T, 1>(args, scale_packs<T, 16 / sizeof(T)>(args, 0));
}

template <class T, ReduceOp OP> __device__ void reduce_elements(const ReduceArgs &args) {
    const u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const u64 stride = u64(gridDim.x) * blockDim.x * sizeof(T);
#pragma unroll 1
    for (u64 offset = thread * sizeof(T); offset < args.byte_count; offset += stride)
        reduce_pack<T, OP, 1, alignof(T)>(args, offset);
}

template <class T> __device__ void run_dynamic_op(const ReduceArgs &args, T *) {
    if constexpr (decltype(widen(T()))(1) / 2 != 0)
        if (args.op == Scale) return void(scale_packs<T, 1>(args, 0));
    args.op == Avg ? reduce_elements<T, Avg>(args) : reduce_elements<T, Dynamic>(args);
}

// The other ops of complex numbers are those of their parts.
template <class T> __device__ void run_dynamic_op(const ReduceArgs &args, Complex<T> *) {
    reduce_elements<Complex<T>, Prod>(args);
}

// Any `reduce` or `scale`, without vector accesses.
template <class... T> __global__ void reduce_generic(const __grid_constant__ ReduceArgs args) {
    if (is_skipped(args)) return;
    u32 index = 0;
    ((index++ == args.dtype_index ? run_dynamic_op(args, (T *)nullptr) : void()), ...);
}
