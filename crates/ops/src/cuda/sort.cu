// Stable sorts of rows: within a warp, within a block, or across blocks.

struct SortArgs {
    SortInput input;
    SortOutput output;
};

constexpr u32 NETWORK_ITEMS = 8;

// A stage of a sorting network, which compares item `k` of a thread with its item `k ^ mask`.
__device__ inline void compare_items(u64 *items, u32 mask) {
#pragma unroll
    for (u32 k = 0; k < NETWORK_ITEMS; k++) {
        const u64 a = items[k], b = items[k ^ mask];
        if (k < (k ^ mask) && b < a) items[k] = b, items[k ^ mask] = a;
    }
}

// A stage that compares item `k` with item `k ^ item_mask` of the lane `get_lane() ^ lane_mask`.
__device__ inline void compare_lanes(u64 *items, u32 lane_mask, u32 item_mask) {
    const bool keeps_lower = get_lane() < (get_lane() ^ lane_mask);
    u64 others[NETWORK_ITEMS];
#pragma unroll
    for (u32 k = 0; k < NETWORK_ITEMS; k++)
        others[k] = __shfl_xor_sync(~0u, items[k ^ item_mask], lane_mask);
#pragma unroll
    for (u32 k = 0; k < NETWORK_ITEMS; k++)
        if ((others[k] < items[k]) == keeps_lower) items[k] = others[k];
}

// Bitonic sort of the items of each `lane_count` consecutive lanes.
__device__ inline void sort_across_lanes(u64 *items, u32 lane_count) {
    compare_items(items, 1);
    compare_items(items, 3), compare_items(items, 1);
    compare_items(items, 7), compare_items(items, 2), compare_items(items, 1);
    for (u32 merged_lanes = 2; merged_lanes <= lane_count; merged_lanes *= 2) {
        compare_lanes(items, merged_lanes - 1, NETWORK_ITEMS - 1);
        for (u32 stride = merged_lanes / 4; stride; stride /= 2) compare_lanes(items, stride, 0);
        compare_items(items, 4), compare_items(items, 2), compare_items(items, 1);
    }
}

// Sorts each row with as few lanes of a warp as hold it. An item is a key above its index.
template <u32 BLOCK_SIZE>
__global__ void __launch_bounds__(BLOCK_SIZE) sort_in_warp(const SortArgs args) {
    await_earlier_kernels();
    // The padding avoids bank conflicts.
    __shared__ u64 sorted[BLOCK_SIZE][NETWORK_ITEMS + 1];
    const u32 lane_count = 1 << (32 - __clz((args.input.len - 1) / NETWORK_ITEMS));
    const u32 lane = threadIdx.x & (lane_count - 1), last = args.input.len - 1;
    const u64 row = (u64(blockIdx.x) * BLOCK_SIZE + threadIdx.x) >> (__ffs(lane_count) - 1);
    const InputRow input(args.input, min(row, args.input.row_count - 1));
    u64 items[NETWORK_ITEMS];
#pragma unroll
    for (u32 k = 0, i = lane; k < NETWORK_ITEMS; k++, i += lane_count) {
        const u64 item = u64(input.load_key(min(i, last))) << 32 | input.load_index(min(i, last));
        items[k] = i <= last ? item : ~0ull;
    }
    sort_across_lanes(items, lane_count);
#pragma unroll
    for (u32 k = 0; k < NETWORK_ITEMS; k++) sorted[threadIdx.x][k] = items[k];
    __syncwarp();
    if (row >= args.input.row_count) return;
    for (u32 i = lane; i < args.output.len; i += lane_count) {
        const u64 item = sorted[threadIdx.x - lane + i / NETWORK_ITEMS][i % NETWORK_ITEMS];
        args.output.store_entry(input.order, row, i, item >> 32, item);
    }
}

template <u32 TILE_SIZE>
__global__ void __launch_bounds__(TILE_BLOCK_SIZE<TILE_SIZE>, 1024 / TILE_BLOCK_SIZE<TILE_SIZE>)
sort_in_block(const SortArgs args) {
    await_earlier_kernels();
    constexpr u32 BLOCK_SIZE = TILE_BLOCK_SIZE<TILE_SIZE>;
    constexpr u32 ITEMS_PER_THREAD = TILE_SIZE / BLOCK_SIZE;
    __shared__ SortedTile<u32, BLOCK_SIZE, ITEMS_PER_THREAD> tile;
    const InputRow input(args.input, blockIdx.x);
    tile.sort_keys(args.input.len, [&](u32 j) { return input.load_key(j); });
    FOR_BLOCK_STRIPED(k, j) if (j < args.output.len) {
        const u32 index = input.load_index(tile.positions[j]);
        args.output.store_entry(input.order, blockIdx.x, j, tile.keys[j], index);
    }
}

// Longer rows use Onesweep (Adinets and Merrill, 2022): one kernel counts all digits, and then one
// kernel for each digit moves the entries. A block has one thread for each value of a digit.

constexpr u32 PASS_COUNT = 32 / DIGIT_BITS;

struct alignas(8) SortEntry { u32 key, index; };

struct CountDigitsArgs {
    SortInput input;
    RowChunks chunks;
    // By row, pass and digit. They start at 0.
    u32 *histograms;
};

template <u32 BLOCK_SIZE>
__global__ void __launch_bounds__(BLOCK_SIZE) count_digits(const CountDigitsArgs args) {
    await_earlier_kernels();
    __shared__ u32 counts[PASS_COUNT][DIGIT_COUNT];
    for (u32 pass = 0; pass < PASS_COUNT; pass++) counts[pass][threadIdx.x] = 0;
    __syncthreads();
    args.chunks.visit_keys<BLOCK_SIZE>(args.input, [&](u32 key) {
        for (u32 pass = 0; pass < PASS_COUNT; pass++)
            atomicAdd(&counts[pass][get_digit(key, pass * DIGIT_BITS)], 1);
    });
    __syncthreads();
    u32 *histograms = args.histograms + u64(args.chunks.get_row()) * PASS_COUNT * DIGIT_COUNT;
    for (u32 pass = 0; pass < PASS_COUNT; pass++)
        if (const u32 count = counts[pass][threadIdx.x])
            atomicAdd(&histograms[pass * DIGIT_COUNT + threadIdx.x], count);
}

// The status of a digit in a tile is 0, or one of these flags above a number: how many of the
// tile's keys have the digit, or the output index after the last of them.
constexpr u32 HAS_COUNT = 1u << 30, HAS_END = 1u << 31;

// Decoupled look-back for one digit: returns the output index of its first key in `tile`.
__device__ inline u32 find_digit_start(const volatile u32 *statuses, int tile) {
    constexpr int BATCH_SIZE = 4;
    for (u32 start = 0;; tile -= BATCH_SIZE) {
        auto load_status = [&](int i) { return statuses[max(tile - 1 - i, 0) * DIGIT_COUNT]; };
        u32 batch[BATCH_SIZE];
#pragma unroll
        for (int i = 0; i < BATCH_SIZE; i++) batch[i] = load_status(i);
#pragma unroll
        for (int i = 0; i < BATCH_SIZE; i++) {
            while (!batch[i]) batch[i] = load_status(i);
            if (batch[i] & HAS_END) return start + (batch[i] - HAS_END);
            start += batch[i] - HAS_COUNT;
        }
    }
}

struct ScatterByDigitArgs {
    SortArgs sort;
    RowChunks tiles;
    const u32 *histograms;
    // By block and digit. They start at 0.
    u32 *statuses;
    // The first pass reads `sort.input` instead, and the last writes `sort.output`.
    const SortEntry *source;
    SortEntry *destination;
    u32 pass;
};

template <u32 TILE_SIZE>
__global__ void __launch_bounds__(DIGIT_COUNT, 3) scatter_by_digit(const ScatterByDigitArgs args) {
    await_earlier_kernels();
    constexpr u32 BLOCK_SIZE = DIGIT_COUNT, ITEMS_PER_THREAD = TILE_SIZE / BLOCK_SIZE;
    __shared__ DigitRanker<BLOCK_SIZE, ITEMS_PER_THREAD> ranker;
    __shared__ SortEntry entries[TILE_SIZE];
    // For each digit: the output index of an entry minus its index in `entries`.
    __shared__ u32 offsets[DIGIT_COUNT];
    const SortInput &input = args.sort.input;
    const u32 tile = args.tiles.get_index(), start = args.tiles.get_start();
    const u32 len = args.tiles.get_len(input), shift = args.pass * DIGIT_BITS;
    const u64 row = args.tiles.get_row();

    const u32 digit = threadIdx.x;
    const u32 row_total = args.histograms[(row * PASS_COUNT + args.pass) * DIGIT_COUNT + digit];
    auto store_entry = [&](u32 i, SortEntry entry) {
        if (args.pass + 1 < PASS_COUNT) (args.destination + row * input.len)[i] = entry;
        else args.sort.output.store_entry(input.order, row, i, entry.key, entry.index);
    };

    u32 keys[ITEMS_PER_THREAD], indices[ITEMS_PER_THREAD], ranks[ITEMS_PER_THREAD];
    if (args.pass == 0) {
        const InputRow input_row(input, row);
        FOR_WARP_STRIPED(k, j) keys[k] = input_row.load_key(start + min(j, len - 1));
        FOR_WARP_STRIPED(k, j) indices[k] = input_row.load_index(start + min(j, len - 1));
    } else {
        const SortEntry *source = args.source + row * input.len + start;
        FOR_WARP_STRIPED(k, j) {
            const SortEntry entry = source[min(j, len - 1)];
            keys[k] = entry.key, indices[k] = entry.index;
        }
    }
    // A digit that all keys share, such as a high one of small ids, keeps their order.
    if (__syncthreads_or(row_total == input.len)) {
        FOR_WARP_STRIPED(k, j) if (j < len) store_entry(start + j, {keys[k], indices[k]});
        return;
    }
    // The padding is counted with the last digit, but only in a row's last tile.
    FOR_WARP_STRIPED(k, j) if (j >= len) keys[k] = ~0u;
    ranker.rank_keys(keys, shift, ranks);

    const u32 first_rank = ranker.get_digit_start(digit);
    const u32 count = ranker.get_digit_start(digit + 1) - first_rank;
    volatile u32 *statuses = args.statuses + u64(blockIdx.x - tile) * DIGIT_COUNT + digit;
    if (tile > 0) statuses[tile * DIGIT_COUNT] = HAS_COUNT | count;
    FOR_WARP_STRIPED(k, j) entries[ranks[k]] = {keys[k], indices[k]};
    u32 output_start, total;
    if (tile > 0) output_start = find_digit_start(statuses, tile);
    else output_start = scan_block(row_total, total);
    statuses[tile * DIGIT_COUNT] = HAS_END | (output_start + count);
    offsets[digit] = output_start - first_rank;
    __syncthreads();

    FOR_BLOCK_STRIPED(k, j) if (j < len)
        store_entry(offsets[get_digit(entries[j].key, shift)] + j, entries[j]);
}
