// The hinge of the alignment loss: by how much each gate outside a token's group of experts exceeds
// the gate of one selected expert. This file follows gather.cu.

struct HingeArgs {
    float *output;
    const float *gates, *groups, *experts, *dy;
    unsigned *bad_index_flag;
    u64 row_count, width, group_count, group_width;
    unsigned lane_shift;  // 2^lane_shift lanes of a warp share a row
};

template <int V, bool IS_GRADIENT>
__global__ void apply_hinge(const __grid_constant__ HingeArgs args) {
    await_earlier_kernels();
    const unsigned lane_count = 1u << args.lane_shift, lane = threadIdx.x & (lane_count - 1);
    GRID_STRIDE_LOOP(i, ((args.row_count << args.lane_shift) + 31) / 32 * 32) {
        const u64 row = i >> args.lane_shift, start = row * args.width;
        u64 expert = 0;
        bool is_valid = false;
        float sum = 0;
        if (row < args.row_count) {
            const u64 group = to_index<u64>(args.groups[row]);
            expert = to_index<u64>(args.experts[row]);
            is_valid = group < args.group_count && expert < args.width;
            if (!is_valid) *args.bad_index_flag = 1;
            const float threshold = is_valid ? args.gates[start + expert] : 0;
            for (u64 column = lane * V; column < args.width; column += lane_count * V) {
                const u64 offset = start + column, in_group = column - group * args.group_width;
                Pack<V> gates(0), result(0);
                if (in_group >= args.group_width || in_group + V > args.group_width) {
                    gates = *reinterpret_cast<const Pack<V> *>(args.gates + offset);
                    result = IS_GRADIENT ? *reinterpret_cast<const Pack<V> *>(args.dy + offset)
                                         : gates - threshold;
                }
#pragma unroll
                for (int j = 0; j < V; j++) {
                    const bool is_counted = is_valid && in_group + j >= args.group_width;
                    if (!is_counted || gates.values[j] <= threshold) result.values[j] = 0;
                    sum += result.values[j];
                }
                *reinterpret_cast<Pack<V> *>(args.output + offset) = result;
            }
        }
        if (IS_GRADIENT) {
            sum = sum_lanes(sum, lane_count);
            // Another lane may have written a zero to the selected expert's element.
            __syncwarp();
            if (is_valid && lane == 0) args.output[start + expert] = -sum;
        }
    }
}
