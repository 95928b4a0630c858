// Reduces a contiguous array over any axes with an operator of reductions.cu, in an order that
// depends only on the shape.

constexpr int MAX_AXES = 6, BLOCK_SIZE = 256;

// The kept axes or the reduced axes of the input.
struct AxisGroup {
    u64 index_count;  // the product of the lengths
    unsigned axis_count;
    struct {
        Divisor len;
        u64 stride;
    } axes[MAX_AXES];  // innermost first

    __device__ u64 get_offset(u64 index) const {
        u64 offset = 0;
#pragma unroll 1
        for (unsigned a = 0; a + 1 < axis_count; a++)
            offset += axes[a].len.divmod(index) * axes[a].stride;
        return offset + index * axes[axis_count - 1].stride;
    }
};

// Lengths and strides count packs. If gridDim.y exceeds 1, each blockIdx.y reduces one split of the
// terms, and stores states instead of results in its own row of `output`.
struct ReduceArgs {
    void *output;
    const void *input;
    AxisGroup kept, reduced;
    ReductionParams params;
};

template <int V, class Op> using States = Pack<V, typename Op::State>;

template <class Op, int V> __device__ States<V, Op> combine(States<V, Op> a, States<V, Op> b) {
    using State = typename Op::State;
    return a.zip(b, [](State x, State y) { return Op::combine(x, y); });
}

// Reduces load(t) for t in range(first, end, step), with UNROLL loads in flight.
template <int V, bool INNER, class Op, class Load>
__device__ States<V, Op> reduce_terms(const Op &op, u64 first, u64 end, u64 step, Load load) {
    constexpr int UNROLL = 8;
    States<V, Op> total = Op::get_identity();
    for (u64 t = first; t < end; t += UNROLL * step) {
        Pack<V, typename Op::Input> x[UNROLL];
#pragma unroll
        for (int k = 0; k < UNROLL; k++)
            x[k] = t + k * step < end ? load(t + k * step) : Pack<V, typename Op::Input>(0);
        auto map_term = [&](int k) {
            const u64 term = t + k * step;
            States<V, Op> states;
#pragma unroll
            for (int j = 0; j < V; j++)
                states.values[j] = term < end ? op.map(x[k].values[j], INNER ? term * V + j : term)
                                              : Op::get_identity();
            return states;
        };
        auto reduce_pair = [&](int k) { return combine<Op, V>(map_term(k), map_term(k + 1)); };
        auto reduce_quad = [&](int k) {
            return combine<Op, V>(reduce_pair(k), reduce_pair(k + 2));
        };
        total = combine<Op, V>(total, combine<Op, V>(reduce_quad(0), reduce_quad(4)));
    }
    return total;
}

// The lanes of a group compute one output. threadIdx.x indexes consecutive addresses: it is the
// lane if the innermost axis is reduced (INNER), and otherwise the group.
template <class Op, int V, bool INNER>
__global__ void __launch_bounds__(BLOCK_SIZE, sizeof(typename Op::State) == 4 ? 4 : 3)
    reduce(const __grid_constant__ ReduceArgs args) {
    await_earlier_kernels();
    using State = typename Op::State;
    constexpr int OUTPUTS = INNER ? 1 : V;  // of each group
    __shared__ States<OUTPUTS, Op> shared[BLOCK_SIZE];
    const unsigned lane = INNER ? threadIdx.x : threadIdx.y,
                   lane_count = INNER ? blockDim.x : blockDim.y;
    const unsigned group = INNER ? threadIdx.y : threadIdx.x,
                   group_count = INNER ? blockDim.y : blockDim.x;
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x,
                   lane_stride = INNER ? 1 : group_count;
    const u64 start = u64(blockIdx.y) * lane_count + lane, step = u64(gridDim.y) * lane_count;
    const u64 output_count = args.kept.index_count, stride = args.reduced.axes[0].stride;

    for (u64 first = u64(blockIdx.x) * group_count; first < output_count;
         first += u64(gridDim.x) * group_count) {
        const u64 index = first + group, end = index < output_count ? args.reduced.index_count : 0;
        const Op op(args.params, index < output_count ? index * OUTPUTS : 0);
        const auto *input = static_cast<const Pack<V, typename Op::Input> *>(args.input) +
                            args.kept.get_offset(index);
        auto load_from_one_axis = [&](u64 t) { return input[INNER ? t : t * stride]; };
        auto load_from_any_axes = [&](u64 t) { return input[args.reduced.get_offset(t)]; };
        const States<V, Op> states = args.reduced.axis_count == 1
            ? reduce_terms<V, INNER>(op, start, end, step, load_from_one_axis)
            : reduce_terms<V, INNER>(op, start, end, step, load_from_any_axes);
        States<OUTPUTS, Op> total;
        if constexpr (INNER)
            total = states.reduce([](State a, State b) { return Op::combine(a, b); });
        else total = states;

        unsigned half = lane_count / 2;
        for (; half * lane_stride >= 32; half /= 2) {
            __syncthreads();
            shared[thread] = total;
            __syncthreads();
            if (lane < half)
                total = combine<Op, OUTPUTS>(total, shared[thread + half * lane_stride]);
        }
        for (; half > 0; half /= 2)
            total = total.map([&](State state) {
                return Op::combine(state, __shfl_xor_sync(~0u, state, half * lane_stride));
            });
        if (index >= output_count || lane != 0) continue;
        if (gridDim.y > 1) {
            static_cast<decltype(total) *>(args.output)[blockIdx.y * output_count + index] = total;
        } else {
            Pack<OUTPUTS, decltype(op.finish(total.values[0]))> results;
            for (int j = 0; j < OUTPUTS; j++) results.values[j] = op.finish(total.values[j]);
            static_cast<decltype(results) *>(args.output)[index] = results;
        }
    }
}
