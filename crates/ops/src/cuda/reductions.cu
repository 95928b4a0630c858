// The operators of the kernel in reduce.cu. An operator has a `State`, its `get_identity()`, and:
// - `map(x, index)`, the state of the element `x` at `index` among the terms of one output;
// - `combine(a, b)`, which is associative and commutative;
// - `finish(state)`, the output element.

// Mirrors the struct in reduce.rs. Each operator states which fields it reads.
struct ReductionParams {
    const void *table;
    LabelPolicy label_policy;
    Divisor outputs_per_entry;  // of `table`
    unsigned integer;
    float constant;
};

// An operator is constructed for one output, or for consecutive ones that a pack holds.
struct Reduction {
    using Input = float;
    using State = float;
    const ReductionParams &params;

    __device__ Reduction(const ReductionParams &params, u64) : params(params) {}
    __device__ float map(float x, u64) const { return x; }
    __device__ float finish(float state) const { return state; }
};

struct Sum : Reduction {
    using Reduction::Reduction;
    static __device__ float get_identity() { return 0; }
    static __device__ float combine(float a, float b) { return a + b; }
};

struct DividedSum : Sum {
    using Sum::Sum;
    __device__ float finish(float sum) const { return sum / params.constant; }
};

struct ScaledSum : Sum {
    using Sum::Sum;
    __device__ float finish(float sum) const { return sum * params.constant; }
};

struct Norm1 : Sum {
    using Sum::Sum;
    __device__ float map(float x, u64) const { return fabsf(x); }
};

struct Norm2 : Sum {
    using Sum::Sum;
    __device__ float map(float x, u64) const { return x * x; }
    __device__ float finish(float sum) const { return sqrtf(sum); }
};

// The order is `integer`.
struct NormP : Sum {
    using Sum::Sum;
    __device__ float map(float x, u64) const { return raise_to_power(fabsf(x), params.integer); }
    __device__ float finish(float sum) const { return powf(sum, 1.0f / params.integer); }
};

// Counts the magnitudes below `constant`.
struct CountBelow : Sum {
    using Sum::Sum;
    __device__ float map(float x, u64) const { return fabsf(x) < params.constant; }
};

// The input holds the labels, and `table` the predictions, with a row for each label.
struct NegativeLogLikelihood : DividedSum {
    using DividedSum::DividedSum;
    __device__ float map(float label, u64 row) const {
        const LabelPolicy &policy = params.label_policy;
        const float *predictions = static_cast<const float *>(params.table);
        const u64 column = policy.to_class(label);
        return column == NO_CLASS ? 0 : -predictions[row * policy.class_count + column];
    }
};

struct Product : Reduction {
    using Reduction::Reduction;
    static __device__ float get_identity() { return 1; }
    static __device__ float combine(float a, float b) { return a * b; }
};

// Max and Min return NaN if any term is NaN.
struct Max : Reduction {
    using Reduction::Reduction;
    static __device__ float get_identity() { return -FLOAT_INFINITY; }
    static __device__ float combine(float a, float b) { return a > b || a != a ? a : b; }
};

struct Min : Reduction {
    using Reduction::Reduction;
    static __device__ float get_identity() { return FLOAT_INFINITY; }
    static __device__ float combine(float a, float b) { return a < b || a != a ? a : b; }
};

// The index of the first maximum as a T, where NaN is the greatest value. A state holds the order
// of a value above its complemented index, so the greatest state wins.
template <class T> struct ArgMax : Reduction {
    using Reduction::Reduction;
    using State = u64;
    static __device__ u64 get_identity() { return 0; }
    static __device__ u64 combine(u64 a, u64 b) { return a > b ? a : b; }
    static __device__ u64 map(float x, u64 index) {
        const int bits = __float_as_int(x + 0.0f);  // -0 becomes +0
        const unsigned order = x != x ? ~0u : bits ^ (bits >> 31 | 0x80000000u);
        return u64(order) << 32 | ~unsigned(index);
    }
    static __device__ T finish(u64 state) { return T(~unsigned(state)); }
};

// Considers only the first `integer` terms of an output whose int32 entry in `table` is 0.
struct PartialArgMax : ArgMax<int> {
    unsigned term_limit;

    __device__ PartialArgMax(const ReductionParams &params, u64 output_index)
        : ArgMax(params, output_index) {
        params.outputs_per_entry.divmod(output_index);
        term_limit = static_cast<const int *>(params.table)[output_index] ? ~0u : params.integer;
    }
    __device__ u64 map(float x, u64 index) const {
        return unsigned(index) < term_limit ? ArgMax::map(x, index) : 0;
    }
};

// The second pass of `Op`, whose input is the states of the first.
template <class Op> struct Merge : Op {
    using Op::Op;
    using Input = typename Op::State;
    __device__ Input map(Input state, u64) const { return state; }
};
