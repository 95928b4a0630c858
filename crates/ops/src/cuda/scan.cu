// Cumulative sums in one pass, with a fixed order of additions. A sequence is the elements that
// differ only in their index on the scanned axis.

constexpr unsigned SCAN_BLOCK_SIZE = 256, SCAN_ITEMS = 32;  // elements for each thread

struct ScanArgs {
    float *output;
    const float *input;
    // The tree of tile sums: by level, node and sequence. A node is 0 until it is published.
    u64 *nodes;
    // The distance between the elements of a sequence.
    Divisor stride;
    u64 len, sequence_count;  // `len` counts packs
    // A tile spans `lane_sequence_count` sequences in a warp, and `warp_count` warps along them.
    unsigned lane_sequence_count, warp_count;
    // The number of tiles along a sequence, and of blocks across all sequences.
    unsigned tile_count, strip_count;
    float bias;
};

// Inclusive prefix sum over the lanes that are a multiple of `lane_stride` apart.
__device__ inline float scan_lanes(float value, unsigned lane_stride) {
#pragma unroll
    for (unsigned step = 1; step < 32; step *= 2)
        if (step >= lane_stride) {
            const float preceding = __shfl_up_sync(~0u, value, step);
            if (threadIdx.x % 32 >= step) value += preceding;
        }
    return value;
}

// Returns the sum of `value` over the preceding warps of the tile, and sets `total` to that of all.
// Only the last lane of each sequence in a warp contributes.
__device__ inline float scan_warps(const ScanArgs &args, float value, float &total) {
    __shared__ float sums[SCAN_BLOCK_SIZE / 32][32];
    const unsigned warp = threadIdx.x / 32, first_warp = warp & -args.warp_count;
    const unsigned last_lane = threadIdx.x % 32 | (32 - args.lane_sequence_count);
    __syncthreads();
    sums[warp][threadIdx.x % 32] = value;
    __syncthreads();
    float prefix = total = 0;
    for (unsigned other = first_warp; other < first_warp + args.warp_count; other++) {
        if (other == warp) prefix = total;
        total += sums[other][last_lane];
    }
    return prefix;
}

// Returns the sum of the tiles before `tile`, whose blocks have lower indices. The threads of a
// sequence read the preceding siblings of one node on each level, and a last child publishes its
// parent. Unlike that of a decoupled look-back, the result does not depend on timing.
__device__ inline float scan_tiles(const ScanArgs &args, unsigned tile, u64 sequence, float sum) {
    const unsigned lane_bits = __ffs(args.lane_sequence_count) - 1;
    const unsigned arity_bits = __ffs(SCAN_BLOCK_SIZE) - 1 - lane_bits, arity = 1 << arity_bits;
    const unsigned sibling = threadIdx.x >> lane_bits;
    const bool is_valid = sequence < args.sequence_count;
    volatile u64 *nodes = args.nodes + sequence;
    bool is_publisher = is_valid && sibling == 0;
    float prefix = 0;
    for (unsigned node = tile, count = args.tile_count; count > 1; node >>= arity_bits) {
        if (is_publisher) nodes[node * args.sequence_count] = 1ull << 32 | __float_as_uint(sum);
        const unsigned sibling_count = node & (arity - 1);
        u64 status = 0;
        if (is_valid && sibling < sibling_count)
            while (!(status = nodes[(node - sibling_count + sibling) * args.sequence_count])) {}
        float total;
        scan_warps(args, scan_lanes(__uint_as_float(status), args.lane_sequence_count), total);
        prefix += total, sum += total;
        is_publisher &= sibling_count == arity - 1;
        nodes += count * args.sequence_count;
        count = (count + arity - 1) >> arity_bits;
    }
    return prefix;
}

// LANE_SEQUENCE_COUNT is `args.lane_sequence_count` as a constant, or 0. A pack is V consecutive
// elements of one sequence.
template <unsigned LANE_SEQUENCE_COUNT, int V>
__global__ void __launch_bounds__(SCAN_BLOCK_SIZE, 4) cumulative_sum(const ScanArgs args) {
    await_earlier_kernels();
    constexpr unsigned PACKS = SCAN_ITEMS / V;
    const unsigned lane_stride =
        LANE_SEQUENCE_COUNT ? LANE_SEQUENCE_COUNT : args.lane_sequence_count;
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32, step = 32 / lane_stride;
    const unsigned tile = blockIdx.x / args.strip_count, strip = blockIdx.x % args.strip_count;
    const u64 warp_group =
        (u64(strip) * (SCAN_BLOCK_SIZE / 32) + warp) >> (__ffs(args.warp_count) - 1);
    const u64 sequence = warp_group * lane_stride + lane % lane_stride;
    const u64 warp_index = u64(tile) * args.warp_count + (warp & (args.warp_count - 1));
    const u64 start = warp_index * PACKS * step + lane / lane_stride;
    const bool is_valid = sequence < args.sequence_count && start < args.len;
    const unsigned remaining = is_valid ? min(args.len - start, u64(PACKS * 32)) : 0;
    const unsigned pack_count = (remaining + step - 1) / step;
    u64 outer = sequence;
    const u64 inner = args.stride.divmod(outer), item_stride = step * args.stride.value;
    const u64 offset = (outer * args.len + start) * args.stride.value + inner;

    Pack<V> packs[PACKS];
    const Pack<V> *input = reinterpret_cast<const Pack<V> *>(args.input) + offset;
#pragma unroll
    for (unsigned k = 0; k < PACKS; k++, input += item_stride)
        packs[k] = k < pack_count ? *input : Pack<V>(0);
    if constexpr (LANE_SEQUENCE_COUNT == 1) {
        // Keeps the memory busy while the tiles wait for each other.
        constexpr unsigned PREFETCH_BLOCKS = 128, TILE_PACKS = SCAN_BLOCK_SIZE * PACKS;
        const unsigned distance = PREFETCH_BLOCKS / args.strip_count;
        if (distance > 0 && tile + distance + 1 < args.tile_count)
            for (unsigned i = threadIdx.x * 4; i < TILE_PACKS; i += SCAN_BLOCK_SIZE * 4)
                prefetch(reinterpret_cast<const Pack<V> *>(args.input) + sequence * args.len +
                         u64(tile + distance) * TILE_PACKS + i);
    }
    float sum = 0, total;
#pragma unroll
    for (unsigned k = 0; k < PACKS; k++) {
        if (k * step >= args.len) break;
        float *values = packs[k].values;
        for (int j = 1; j < V; j++) values[j] += values[j - 1];
        values[V - 1] = sum + scan_lanes(values[V - 1], lane_stride);
        if constexpr (V > 1) {
            const float preceding = __shfl_up_sync(~0u, values[V - 1], lane_stride);
            for (int j = 0; j < V - 1; j++) values[j] += lane < lane_stride ? sum : preceding;
        }
        sum = values[V - 1];
        if (lane_stride < 32) sum = __shfl_sync(~0u, sum, lane | (32 - lane_stride));
    }
    float prefix = scan_warps(args, sum, total);
    prefix += scan_tiles(args, tile, sequence, total);
    Pack<V> *output = reinterpret_cast<Pack<V> *>(args.output) + offset;
#pragma unroll
    for (unsigned k = 0; k < PACKS; k++, output += item_stride)
        if (k < pack_count) *output = packs[k] + prefix + args.bias;
}
