// Applies a formula to each element. Its parameters are, in this order: the outputs by reference,
// the inputs, the float constants, the integer constants, and optionally an ElementIndex and an
// RngState.

constexpr int MAX_OPERANDS = 8, MAX_CONSTANTS = 8, MAX_INTEGERS = 6, MAX_AXES = 8;

struct ElementwiseArgs {
    void *operands[MAX_OPERANDS];  // outputs first
    float constants[MAX_CONSTANTS];
    i64 integers[MAX_INTEGERS];
    Seed seed;
    u64 count;
};

// In row-major order.
struct ElementIndex {
    u64 value;
};

// Converts to each optional parameter of a formula.
struct ElementContext {
    ElementIndex index;
    RngState rng;

    __device__ operator ElementIndex() const { return index; }
    __device__ operator RngState() const { return rng; }
};

// The names that `define_ops!` uses.
namespace dtype {
typedef float F32;
typedef int I32;
typedef unsigned U32;
typedef signed char I8;
typedef unsigned char U8;
typedef short I16;
typedef unsigned short U16;
struct T;  // stands for the template argument of the formula

// Entry `index` of `Declared` with T replaced by `Argument`, or float past the end.
template <int index, class Argument, class... Declared> struct Select {
    typedef float Type;
};
template <int index, class Argument, class First, class... Rest>
struct Select<index, Argument, First, Rest...> : Select<index - 1, Argument, Rest...> {};
template <class Argument, class First, class... Rest> struct Select<0, Argument, First, Rest...> {
    typedef First Type;
};
template <class Argument, class... Rest> struct Select<0, Argument, T, Rest...> {
    typedef Argument Type;
};
}  // namespace dtype

template <class... P> __host__ __device__ constexpr int get_arity(void (*)(P...)) {
    return sizeof...(P);
}

// The vectors of one thread start at element `first`, and are `gap` elements apart.
struct Items {
    u64 first, gap;
    const i64 *offsets;       // of element `first` in each operand
    unsigned broadcast_mask;  // bit o: operand o holds one value for all
    const i64 *strides;       // between the elements in each operand, or null for 1
};

// An operand's elements in one thread. A broadcast scalar stays apart until `expand_scalar`, so
// that the loads of the other operands need not wait for it.
template <int V, int ITEMS, class T> struct Operand {
    Pack<V, T> vectors[ITEMS];
    T scalar;
    bool is_broadcast;

    __device__ Operand(const T *address, i64 gap, bool is_broadcast) : is_broadcast(is_broadcast) {
        if (is_broadcast) scalar = *address;
        else
            for (int k = 0; k < ITEMS; k++)
                vectors[k] = *reinterpret_cast<const Pack<V, T> *>(address + k * gap);
    }

    __device__ void expand_scalar() {
        if (is_broadcast)
            for (Pack<V, T> &vector : vectors) vector = scalar;
    }
};

template <auto formula, int OUTPUTS, int INPUTS, int CONSTANTS, int INTEGERS, class... Dtypes>
struct Op {
    static constexpr int OPERANDS = OUTPUTS + INPUTS;

    template <int o> using Element = typename dtype::Select<o, Dtypes...>::Type;

    // The number of elements of the widest operand in 16 bytes.
    template <int o = 0> static __host__ __device__ constexpr int get_vector_len() {
        if constexpr (o == OPERANDS) {
            return 16;
        } else {
            constexpr int len = 16 / sizeof(Element<o>), other_len = get_vector_len<o + 1>();
            return len < other_len ? len : other_len;
        }
    }

    // The vectors of each thread, where the shape allows. They share their index arithmetic, and
    // their loads overlap. An operand that is narrower than the others leaves fewer bytes in each.
    template <int o = 1> static __host__ __device__ constexpr int get_item_count() {
        if constexpr (o == OPERANDS) return 2;
        else return sizeof(Element<o>) == sizeof(Element<0>) ? get_item_count<o + 1>() : 4;
    }

    // Computes ITEMS vectors of V elements. Each level of recursion loads one operand; the compiler
    // removes the load of an output that `formula` does not read.
    template <int V, int ITEMS, class... Loaded>
    static __device__ __forceinline__ void apply(const ElementwiseArgs &args, const Items &items,
                                                 Loaded &...loaded) {
        constexpr int o = sizeof...(Loaded);
        if constexpr (o < OPERANDS) {
            typedef Pack<V, Element<o>> Vector;
            Element<o> *address = static_cast<Element<o> *>(args.operands[o]) + items.offsets[o];
            const bool is_broadcast = o >= OUTPUTS && items.broadcast_mask >> o & 1;
            const i64 gap = items.gap * (items.strides ? items.strides[o] : 1);
            Operand<V, ITEMS, Element<o>> operand(address, gap, is_broadcast);
            apply<V, ITEMS>(args, items, loaded..., operand);
            if constexpr (o < OUTPUTS)
                for (int k = 0; k < ITEMS; k++)
                    *reinterpret_cast<Vector *>(address + k * gap) = operand.vectors[k];
        } else {
            (loaded.expand_scalar(), ...);
#pragma unroll
            for (int k = 0; k < ITEMS; k++) {
                const u64 first = items.first + k * items.gap;
                RngState rng(args.seed, first / 4);
#pragma unroll
                for (int j = 0; j < V; j++) {
                    if (j > 0 && j % 4 == 0) rng = RngState(args.seed, (first + j) / 4);
                    const int lane = V > 1 ? j % 4 : first % 4;
                    const ElementContext context{{first + j}, rng.select_lane(lane)};
                    invoke(args, context, loaded.vectors[k].values[j]...);
                }
            }
        }
    }

    template <int V, int ITEMS>
    static __device__ void apply_contiguous(const ElementwiseArgs &args, u64 first, u64 gap) {
        i64 offsets[OPERANDS];
#pragma unroll
        for (int o = 0; o < OPERANDS; o++) offsets[o] = first;
        apply<V, ITEMS>(args, {first, gap, offsets});
    }

    // `apply` with zeros, for each output o whose bit in `mask` is set.
    template <int V, int ITEMS, int o = 0>
    static __device__ void clear(const ElementwiseArgs &args, u64 gap, const i64 *offsets,
                                 unsigned mask) {
        if constexpr (o < OUTPUTS) {
            typedef Pack<V, Element<o>> Vector;
            Element<o> *address = static_cast<Element<o> *>(args.operands[o]) + offsets[o];
            if (mask >> o & 1)
                for (int k = 0; k < ITEMS; k++)
                    *reinterpret_cast<Vector *>(address + k * gap) = Vector(0);
            clear<V, ITEMS, o + 1>(args, gap, offsets, mask);
        }
    }

    // Appends one argument to `bound` at each level of recursion, then calls `formula`.
    template <class... Bound>
    static __device__ __forceinline__ void invoke(const ElementwiseArgs &args,
                                                  const ElementContext &context, Bound &...bound) {
        constexpr int count = sizeof...(Bound), next = count - OPERANDS;
        if constexpr (next < CONSTANTS) invoke(args, context, bound..., args.constants[next]);
        else if constexpr (next < CONSTANTS + INTEGERS)
            invoke(args, context, bound..., args.integers[next - CONSTANTS]);
        else if constexpr (count < get_arity(formula)) invoke(args, context, bound..., context);
        else formula(bound...);
    }
};

template <class F> __global__ void apply_contiguous(const __grid_constant__ ElementwiseArgs args) {
    await_earlier_kernels();
    constexpr int V = F::get_vector_len(), ITEMS = F::get_item_count();
    // A multiple of a warp's vectors keeps each item aligned to cache lines.
    const u64 gap = args.count / (ITEMS * 32 * V) * (32 * V);
    if (const u64 i = get_thread_index(); i < gap / V)
        F::template apply_contiguous<V, ITEMS>(args, i * V, gap);
    if (blockIdx.x == 0)
#pragma unroll 1
        for (u64 i = gap * ITEMS + threadIdx.x; i < args.count; i += blockDim.x)
            F::template apply_contiguous<1, 1>(args, i, 0);
}

struct StridedArgs {
    ElementwiseArgs base;
    unsigned axis_count, broadcast_mask;
    struct {
        Divisor len;
        i64 strides[MAX_OPERANDS];
    } axes[MAX_AXES];  // innermost first; the length of the first is divided by ITEMS
};

template <class F, bool IS_VECTORIZED, bool IS_SPLIT>
__global__ void apply_strided(const __grid_constant__ StridedArgs args) {
    await_earlier_kernels();
    constexpr int V = IS_VECTORIZED ? F::get_vector_len() : 1;
    constexpr int ITEMS = IS_SPLIT ? F::get_item_count() : 1;
    const u64 gap = args.axes[0].len.value;
    if (const u64 i = get_thread_index(); i < args.base.count / (V * ITEMS)) {
        i64 offsets[F::OPERANDS];
        u64 remaining = i * V;
        const u64 column = args.axes[0].len.divmod(remaining);
        const u64 first = (i * V - column) * ITEMS + column;
#pragma unroll
        for (int o = 0; o < F::OPERANDS; o++) offsets[o] = column * args.axes[0].strides[o];
#pragma unroll 1
        for (unsigned a = 1; a < args.axis_count; a++) {
            const i64 index =
                a + 1 < args.axis_count ? args.axes[a].len.divmod(remaining) : remaining;
#pragma unroll
            for (int o = 0; o < F::OPERANDS; o++) offsets[o] += index * args.axes[a].strides[o];
        }
        const i64 *strides = IS_VECTORIZED ? nullptr : args.axes[0].strides;
        F::template apply<V, ITEMS>(args.base, {first, gap, offsets, args.broadcast_mask, strides});
    }
    // Only a launch with one axis and one item has a remainder.
    if (ITEMS == 1 && blockIdx.x == 0 && threadIdx.x < args.base.count % V) {
        const i64 index = args.base.count - 1 - threadIdx.x;
        i64 offsets[F::OPERANDS];
#pragma unroll
        for (int o = 0; o < F::OPERANDS; o++) offsets[o] = index * args.axes[0].strides[o];
        F::template apply<1, 1>(args.base, {u64(index), 0, offsets});
    }
}

struct Ids {
    const void *values;
    unsigned *bad_index_flag;  // null if the values are int32, and otherwise they are float32
    u64 limit;

    // Reads entry `row` into `id`, and returns whether it is in range.
    __device__ bool read(u64 row, u64 &id) const {
        const int bits = static_cast<const int *>(values)[row];
        if (!bad_index_flag) {
            id = i64(bits);
        } else {
            const float value = __int_as_float(bits);
            id = value >= 0 && value < 0x1p63f ? u64(value) : limit;
            if (id >= limit) *bad_index_flag = 1;
        }
        return id < limit;
    }
};

struct IndexedArgs {
    ElementwiseArgs base;
    Ids ids;
    Divisor gap;  // the width of a row, divided by ITEMS
    i64 row_strides[MAX_OPERANDS];
    unsigned table_mask;   // bit o: operand o is accessed at row ids[r] instead of row r
    unsigned scalar_mask;  // bit o: operand o has one value for each row
};

template <class F, bool IS_VECTORIZED, bool IS_SPLIT>
__global__ void apply_indexed(const __grid_constant__ IndexedArgs args) {
    await_earlier_kernels();
    constexpr int V = IS_VECTORIZED ? F::get_vector_len() : 1;
    constexpr int ITEMS = IS_SPLIT ? F::get_item_count() : 1;
    const u64 gap = args.gap.value;
    if (const u64 i = get_thread_index(); i < args.base.count / (V * ITEMS)) {
        u64 row = i * V, id;
        const u64 column = args.gap.divmod(row), first = (i * V - column) * ITEMS + column;
        const bool is_in_range = args.ids.read(row, id);
        i64 offsets[F::OPERANDS];
#pragma unroll
        for (int o = 0; o < F::OPERANDS; o++)
            offsets[o] = (args.table_mask >> o & 1 ? id : row) * args.row_strides[o] +
                         (args.scalar_mask >> o & 1 ? 0 : column);
        if (is_in_range)
            F::template apply<V, ITEMS>(args.base, {first, gap, offsets, args.scalar_mask});
        else if (!args.ids.bad_index_flag)
            F::template clear<V, ITEMS>(args.base, gap, offsets, ~args.table_mask);
    }
}

struct OneHotArgs {
    float *output;
    u64 row_count;
    Ids ids;
};

// Sets column ids[r] of each row r to 1.
__global__ void scatter_ones(const __grid_constant__ OneHotArgs args) {
    await_earlier_kernels();
    GRID_STRIDE_LOOP(row, args.row_count)
        if (u64 id; args.ids.read(row, id)) args.output[row * args.ids.limit + id] = 1;
}
