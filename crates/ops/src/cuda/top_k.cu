// Radix selection: finds the `k` lowest keys of each row, and writes them in their input order.

// The leading bits of a row's k-th key. All fields start at 0.
struct Threshold {
    u32 prefix, prefix_mask;
    // The number of keys below `prefix`.
    u32 lower_count;
    // Whether every key with the prefix is selected, so that no further digit is needed.
    u32 is_final;

    __device__ bool has_prefix(u32 key) const { return (key & prefix_mask) == prefix; }
};

// Appends the digit at `shift` to `threshold`, given its histogram over the keys with the prefix.
// Clears the histogram.
template <u32 BLOCK_SIZE, u32 BIN_COUNT>
__device__ void refine_threshold(Threshold &threshold, volatile u32 *histogram, u32 shift, u32 k) {
    constexpr u32 BINS_PER_THREAD = (BIN_COUNT + BLOCK_SIZE - 1) / BLOCK_SIZE;
    const Threshold previous = threshold;
    const u32 first_bin = threadIdx.x * BINS_PER_THREAD;
    u32 counts[BINS_PER_THREAD] = {}, sum = 0, total;
    if (first_bin < BIN_COUNT) {
#pragma unroll
        for (u32 i = 0; i < BINS_PER_THREAD; i++) sum += counts[i] = histogram[first_bin + i];
        for (u32 i = 0; i < BINS_PER_THREAD; i++) histogram[first_bin + i] = 0;
    }
    u32 start = previous.lower_count + scan_block(sum, total);
#pragma unroll
    for (u32 i = 0; i < BINS_PER_THREAD; i++) {
        const u32 end = start + counts[i];
        if (start < k && k <= end)
            threshold = {previous.prefix | (first_bin + i) << shift, ~0u << shift, start, end == k};
        start = end;
    }
}

// A row of several tiles is read once for each digit, so its digits are wider.
constexpr u32 WIDE_DIGIT_COUNT = 1 << 11;

// It starts at 0.
struct RowSelection {
    Threshold threshold;
    u32 histogram[WIDE_DIGIT_COUNT];
    u64 finished_chunk_count;
};

struct SelectArgs {
    SortInput input;
    RowChunks chunks;
    // Null if a row is one tile.
    RowSelection *selections;
    u64 *tile_status;
    // `k` for each row.
    u32 *selected_values, *selected_indices;
    u32 k, shift;
};

// Counts the digit at `shift`. The last block of a row to finish refines its threshold.
template <u32 BLOCK_SIZE>
__global__ void __launch_bounds__(BLOCK_SIZE) find_threshold_digit(const SelectArgs args) {
    await_earlier_kernels();
    __shared__ u32 counts[WIDE_DIGIT_COUNT];
    RowSelection &selection = args.selections[args.chunks.get_row()];
    const Threshold threshold = selection.threshold;
    if (threshold.is_final) return;
    for (u32 bin = threadIdx.x; bin < WIDE_DIGIT_COUNT; bin += BLOCK_SIZE) counts[bin] = 0;
    __syncthreads();
    args.chunks.visit_keys<BLOCK_SIZE>(args.input, [&](u32 key) {
        if (threshold.has_prefix(key))
            atomicAdd(&counts[(key >> args.shift) % WIDE_DIGIT_COUNT], 1);
    });
    __syncthreads();
    u32 *histogram = counts;
    if (args.chunks.count > 1) {
        histogram = selection.histogram;
        for (u32 bin = threadIdx.x; bin < WIDE_DIGIT_COUNT; bin += BLOCK_SIZE)
            if (counts[bin]) atomicAdd(&histogram[bin], counts[bin]);
        __threadfence();
        __syncthreads();
        const bool is_last = threadIdx.x == 0 &&
                             atomicAdd(&selection.finished_chunk_count, 1) + 1 == args.chunks.count;
        if (!__syncthreads_or(is_last)) return;
        __threadfence();
        if (is_last) selection.finished_chunk_count = 0;
    }
    refine_threshold<BLOCK_SIZE, WIDE_DIGIT_COUNT>(selection.threshold, histogram, args.shift,
                                                   args.k);
}

// Returns the threshold of a row that is one tile of warp-striped `keys`.
template <u32 BLOCK_SIZE, u32 ITEMS_PER_THREAD>
__device__ Threshold find_tile_threshold(const u32 *keys, u32 len, u32 selected_count) {
    __shared__ Threshold shared_threshold;
    __shared__ u32 counts[DIGIT_COUNT];
    if (threadIdx.x == 0) shared_threshold = {};
    for (u32 bin = threadIdx.x; bin < DIGIT_COUNT; bin += BLOCK_SIZE) counts[bin] = 0;
    for (int shift = 32 - DIGIT_BITS;; shift -= DIGIT_BITS) {
        __syncthreads();
        const Threshold threshold = shared_threshold;
        if (shift < 0 || threshold.is_final) return threshold;
        FOR_WARP_STRIPED(k, j) if (j < len && threshold.has_prefix(keys[k]))
            atomicAdd(&counts[get_digit(keys[k], shift)], 1);
        __syncthreads();
        refine_threshold<BLOCK_SIZE, DIGIT_COUNT>(shared_threshold, counts, shift, selected_count);
    }
}

// Selects the keys below the threshold, and the first of those that have its prefix.
template <u32 TILE_SIZE>
__global__ void __launch_bounds__(TILE_BLOCK_SIZE<TILE_SIZE>) select_keys(const SelectArgs args) {
    await_earlier_kernels();
    constexpr u32 BLOCK_SIZE = TILE_BLOCK_SIZE<TILE_SIZE>;
    constexpr u32 ITEMS_PER_THREAD = TILE_SIZE / BLOCK_SIZE;
    const u32 tile = args.chunks.get_index(), start = args.chunks.get_start();
    const u32 len = args.chunks.get_len(args.input);
    const u64 row = args.chunks.get_row();
    const InputRow input(args.input, row);
    u32 keys[ITEMS_PER_THREAD];
    FOR_WARP_STRIPED(k, j) keys[k] = input.load_key(start + min(j, len - 1));
    const Threshold threshold =
        args.selections ? args.selections[row].threshold
                        : find_tile_threshold<BLOCK_SIZE, ITEMS_PER_THREAD>(keys, len, args.k);
    auto is_lower = [&](u32 k, u32 j) { return j < len && keys[k] < threshold.prefix; };
    auto is_tied = [&](u32 k, u32 j) { return j < len && threshold.has_prefix(keys[k]); };

    // One prefix sum counts the lower keys in its high word, and the tied keys in its low word.
    u32 lower_count = 0, tied_count = 0;
    FOR_WARP_STRIPED(k, j) lower_count += is_lower(k, j), tied_count += is_tied(k, j);
    const u64 own_counts = u64(lower_count) << 32 | tied_count;
    u64 total, counts = __shfl_sync(~0u, scan_block(own_counts, total), 0);
    if (args.selections) counts += scan_grid(args.tile_status + (blockIdx.x - tile), tile, total);
    if (!__any_sync(~0u, own_counts != 0)) return;
    lower_count = counts >> 32, tied_count = counts;
    const u32 tied_limit = args.k - threshold.lower_count;
    FOR_WARP_STRIPED(k, j) {
        const u32 lower_mask = __ballot_sync(~0u, is_lower(k, j));
        const u32 tied_mask = __ballot_sync(~0u, is_tied(k, j));
        if (!(lower_mask | tied_mask)) continue;
        const u32 tied_rank = tied_count + count_preceding_lanes(tied_mask);
        const u32 i = lower_count + count_preceding_lanes(lower_mask) + min(tied_rank, tied_limit);
        if (is_lower(k, j) || (is_tied(k, j) && tied_rank < tied_limit)) {
            args.selected_values[row * args.k + i] = input.order.decode_key(keys[k]);
            args.selected_indices[row * args.k + i] = input.load_index(start + j);
        }
        lower_count += __popc(lower_mask), tied_count += __popc(tied_mask);
    }
}
