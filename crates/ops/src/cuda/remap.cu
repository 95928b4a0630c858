// Fills a contiguous array from shifted, broadcast or permuted indices of another; indices outside
// the input give `fill_value`. Hetu keeps some of these mappings in GPU memory, as int32 tables.
// The kernel reads and validates them, so that the host need not synchronize with the GPU.

constexpr int MAX_AXES = 8;

struct Axis {
    Divisor len;
    u64 input_len, input_stride;
    i64 shift;             // input index minus output index
    unsigned table_index;  // this axis's entry in the table
};

struct RemapArgs {
    float *output;
    const float *input;
    const unsigned *table;
    unsigned *bad_index_flag;
    u64 count, input_count;
    float fill_value;
    unsigned axis_count;
    Axis axes[MAX_AXES];  // innermost first; axes[1] has length 1 if axis_count is 1
};

// Each of the next four updates `axes` from the table, and returns whether the table is valid.

__device__ bool ignore_table(const RemapArgs &, Axis *) { return true; }

// The table holds the start of the smaller array in the larger. On entry, `shift` is the shift for
// a start of 1.
__device__ bool read_starts(const RemapArgs &args, Axis *axes) {
    for (unsigned a = 0; a < args.axis_count; a++) {
        const i64 start = args.table[axes[a].table_index],
                  max_shift = axes[a].input_len - axes[a].len.value;
        if (start > max_shift / axes[a].shift) return false;
        axes[a].shift *= start;
    }
    return true;
}

// The table holds 1 for each broadcast axis. Hetu passes wrong values in the other entries when it
// broadcasts a gradient, so those lengths come from the output.
__device__ bool read_broadcast_axes(const RemapArgs &args, Axis *axes) {
    u64 count = 1;
    for (unsigned a = 0; a < args.axis_count; a++) {
        const bool is_broadcast = args.table[axes[a].table_index] == 1;
        axes[a].input_stride = is_broadcast ? 0 : count;
        count *= is_broadcast ? 1 : axes[a].len.value;
    }
    return count == args.input_count;
}

// The table holds the input axis of each output axis.
__device__ bool read_permutation(const RemapArgs &args, Axis *axes) {
    unsigned used_mask = 0;
    for (unsigned a = 0; a < args.axis_count; a++) {
        const unsigned source = args.axis_count - 1 - args.table[axes[a].table_index];
        if (source >= args.axis_count || args.axes[source].input_len != axes[a].len.value)
            return false;
        axes[a].input_len = args.axes[source].input_len;
        axes[a].input_stride = args.axes[source].input_stride;
        used_mask |= 1u << source;
    }
    return used_mask == (1u << args.axis_count) - 1;
}

// `Index` has 32 bits wherever both counts allow, because index arithmetic limits the throughput.
// With WRAPS, an index past the end of an axis continues at its start.
template <auto read_table, class Index, bool WRAPS = false>
__global__ void remap(const __grid_constant__ RemapArgs args) {
    await_earlier_kernels();
    __shared__ Axis axes[MAX_AXES];
    __shared__ bool is_valid;
    if (threadIdx.x < MAX_AXES) axes[threadIdx.x] = args.axes[threadIdx.x];
    __syncthreads();
    if (threadIdx.x == 0 && !(is_valid = read_table(args, axes))) *args.bad_index_flag = 1;
    __syncthreads();
    if (!is_valid) return;

    const Axis x = axes[0], y = axes[1];
    const Index count = args.count;
    auto shift_index = [](Index index, const Axis &axis) {
        index += Index(axis.shift);
        return WRAPS && index >= Index(axis.input_len) ? index - Index(axis.input_len) : index;
    };
    GRID_STRIDE_LOOP(pack_index, (args.count + 3) / 4) {
        const Index first = pack_index * 4;
        Index column, row, plane_offset;
        bool is_plane_in_bounds;
        auto unravel_index = [&](Index remaining) {
            is_plane_in_bounds = remaining < count;
            plane_offset = 0;
            column = x.len.divmod(remaining);
            row = y.len.divmod(remaining);
#pragma unroll 1
            for (unsigned a = 2; a < args.axis_count; a++) {
                const Index index = shift_index(axes[a].len.divmod(remaining), axes[a]);
                is_plane_in_bounds &= index < Index(axes[a].input_len);
                plane_offset += index * Index(axes[a].input_stride);
            }
        };
        unravel_index(first);
        Pack<4> pack;
#pragma unroll
        for (int j = 0; j < 4; j++, column++) {
            if (j > 0 && column == Index(x.len.value)) {
                column = 0;
                if (++row == Index(y.len.value)) unravel_index(first + j);
            }
            const Index input_column = shift_index(column, x), input_row = shift_index(row, y);
            const bool is_in_bounds = is_plane_in_bounds && input_column < Index(x.input_len) &&
                                      input_row < Index(y.input_len);
            const Index offset = plane_offset + input_row * Index(y.input_stride) +
                                 input_column * Index(x.input_stride);
            pack.values[j] = is_in_bounds ? args.input[offset] : args.fill_value;
        }
        if (count - first >= 4 && u64(args.output) % 16 == 0) {
            *reinterpret_cast<Pack<4> *>(args.output + first) = pack;
        } else {
#pragma unroll
            for (int j = 0; j < 4; j++)
                if (first + j < count) args.output[first + j] = pack.values[j];
        }
    }
}
