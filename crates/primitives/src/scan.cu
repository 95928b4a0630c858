// Loops over a tile, binary search and prefix sums. A tile is the range that one block processes.

typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

// Block-striped loop over this thread's items: item `k` is at index `j` of the tile. BLOCK_SIZE and
// ITEMS_PER_THREAD are constants of the enclosing scope.
#define FOR_BLOCK_STRIPED(k, j)                                                                    \
    _Pragma("unroll") for (u32 k = 0, j = threadIdx.x; k < ITEMS_PER_THREAD; k++, j += BLOCK_SIZE)

// Warp-striped loop: as above, but each warp covers a contiguous range of the tile.
#define FOR_WARP_STRIPED(k, j)                                                                     \
    _Pragma("unroll") for (u32 k = 0, j = threadIdx.x / 32 * 32 * ITEMS_PER_THREAD + get_lane();   \
                           k < ITEMS_PER_THREAD; k++, j += 32)

__device__ u32 get_lane() { return threadIdx.x % 32; }

// Returns how many of the lanes in `mask` precede this one.
__device__ u32 count_preceding_lanes(u32 mask) { return __popc(mask & ((1u << get_lane()) - 1)); }

// Binary search for the first index in [low, high) at which `predicate` is false.
template <class N, class F> __device__ N partition_point(N low, N high, F predicate) {
    while (low < high) {
        const N middle = low + (high - low) / 2;
        if (predicate(middle)) low = middle + 1;
        else high = middle;
    }
    return low;
}

// Returns the exclusive prefix sum of `value` over the block, and sets `total` to the block's sum.
template <class N> __device__ N scan_block(N value, N &total) {
    __shared__ N warp_sums[32];
    const u32 warp = threadIdx.x / 32;
    auto scan_warp_inclusive = [&](N sum) {
        for (u32 step = 1; step < 32; step *= 2) {
            const N preceding = __shfl_up_sync(~0u, sum, step);
            if (get_lane() >= step) sum += preceding;
        }
        return sum;
    };
    const N lane_prefix = scan_warp_inclusive(value);
    __syncthreads();
    if (get_lane() == 31) warp_sums[warp] = lane_prefix;
    __syncthreads();
    const N warp_prefix =
        scan_warp_inclusive(get_lane() < blockDim.x / 32 ? warp_sums[get_lane()] : 0);
    total = __shfl_sync(~0u, warp_prefix, 31);
    return __shfl_sync(~0u, warp_prefix, warp) - warp_sums[warp] + lane_prefix - value;
}

// A tile's status is 0 until it is published. It then has one of these flags, and a count above.
enum TileStatus { AGGREGATE = 1, INCLUSIVE_PREFIX = 2 };

// Returns the sum of `aggregate` over the tiles before `tile`, whose blocks have lower indices.
// This is the decoupled look-back scan of Merrill and Garland (2016).
template <class N> __device__ N scan_grid(volatile u64 *tile_status, u32 tile, N aggregate) {
    __shared__ N shared_sum;
    if (threadIdx.x < 32) {
        if (get_lane() == 0) tile_status[tile] = u64(aggregate) << 2 | AGGREGATE;
        N sum = 0;
        for (u32 prefix_mask = 0, distance = 1 + get_lane(); !prefix_mask; distance += 32) {
            u64 status = INCLUSIVE_PREFIX;
            while (distance <= tile && !(status = tile_status[tile - distance])) {}
            prefix_mask = __ballot_sync(~0u, status & INCLUSIVE_PREFIX);
            sum += prefix_mask & ((1u << get_lane()) - 1) ? 0 : status >> 2;
        }
        for (u32 step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
        if (get_lane() == 0) tile_status[tile] = u64(sum + aggregate) << 2 | INCLUSIVE_PREFIX;
        if (get_lane() == 0) shared_sum = sum;
    }
    __syncthreads();
    return shared_sum;
}
