// Stable sort of keys: tiles are sorted, then merged with merge-path partitioning.
//
// A run is a sequence of sorted keys. A position is an entry's index in the concatenation of all
// input runs. Values do not move during the sort; reduce.cu finds them by position.

template <class K> struct SortTilesArgs {
    const K *input_keys;
    u64 entry_count;
    K *output_keys;
    u32 *output_positions;
};

template <class K> __global__ void __launch_bounds__(512) sort_tiles(const SortTilesArgs<K> args) {
    // Few items for each thread keep the latency of a small input low.
    constexpr u32 BLOCK_SIZE = 512, ITEMS_PER_THREAD = TILE_SIZE / BLOCK_SIZE;
    __shared__ SortedTile<K, BLOCK_SIZE, ITEMS_PER_THREAD> tile;
    const u32 len = get_tile_len(args.entry_count);
    tile.sort_keys(len, [&](u32 j) { return args.input_keys[get_tile_start() + j]; });
    FOR_BLOCK_STRIPED(k, j) if (j < len) {
        args.output_keys[get_tile_start() + j] = tile.keys[j];
        args.output_positions[get_tile_start() + j] = get_tile_start() + tile.positions[j];
    }
}

// A table of runs ends with a sentinel, whose `start` is the total entry count.
struct Run { u64 start; const void *keys, *values; };

__device__ u32 find_run(const Run *runs, u32 run_count, u64 position) {
    auto ends_before = [&](u32 run) { return runs[run + 1].start <= position; };
    return partition_point(0u, run_count - 1, ends_before);
}

// One pass merges adjacent pairs of sorted sequences, each made of `merge_width` input runs.
template <class K> struct MergePass {
    // Null if the input runs are the tiles of `sort_tiles`.
    const Run *runs;
    u64 run_count, merge_width, entry_count;
    // The previous pass's output. Null in the first pass over `runs`, which reads them directly.
    const K *keys;
    const u32 *positions;
    // For each tile: how many of its pair's preceding keys come from the left sequence.
    u64 *splits;
    // For each tile: its `TileStatus` in reduce.cu's prefix sum.
    u64 *tile_status;
};

// The pair that produces output `index`: the sequences [begin, middle) and [middle, end).
template <class K> struct MergePair {
    const K *left, *right;
    u32 begin, middle, end;

    __device__ MergePair(const MergePass<K> &pass, u64 index) {
        auto get_start = [&](u64 run) {
            return pass.runs ? pass.runs[min(run, pass.run_count)].start
                             : min(run * TILE_SIZE, pass.entry_count);
        };
        auto get_keys = [&](u64 run) {
            return pass.keys ? pass.keys + get_start(run)
                             : static_cast<const K *>(pass.runs[run].keys);
        };
        const u64 run = pass.runs ? find_run(pass.runs, pass.run_count, index) : index / TILE_SIZE;
        const u64 first_run = run & ~(2 * pass.merge_width - 1);
        left = get_keys(first_run), right = get_keys(first_run + pass.merge_width);
        begin = get_start(first_run), middle = get_start(first_run + pass.merge_width);
        end = get_start(first_run + 2 * pass.merge_width);
    }
};

// Merge-path search: returns how many of the first `diagonal` merged keys come from `left`.
template <class K>
__device__ u32 find_split(const K *left, u32 left_len, const K *right, u32 right_len,
                          u32 diagonal) {
    auto is_taken = [&](u32 i) { return left[i] <= right[diagonal - 1 - i]; };
    return partition_point(diagonal - min(diagonal, right_len), min(diagonal, left_len), is_taken);
}

// Computes `splits` and clears `tile_status`.
template <class K> __global__ void partition_tiles(const MergePass<K> pass) {
    FOR_GRID_STRIDE(tile, (pass.entry_count + TILE_SIZE - 1) / TILE_SIZE) {
        const MergePair<K> pair(pass, tile * TILE_SIZE);
        const u32 left_len = pair.middle - pair.begin, right_len = pair.end - pair.middle;
        const u32 diagonal = tile * TILE_SIZE - pair.begin;
        pass.splits[tile] = find_split(pair.left, left_len, pair.right, right_len, diagonal);
        pass.tile_status[tile] = 0;
    }
}

// One pair's output from index `start` to the end of the pair or the tile, merged in shared memory.
template <class K> struct MergedRange {
    MergePair<K> pair;
    u32 left_start, right_start, left_len, len;
    K *keys;
    u16 *order;

    // `shared_keys` has `TILE_SIZE` elements.
    __device__ MergedRange(const MergePass<K> &pass, u32 start, K *shared_keys)
        : pair(pass, start), keys(shared_keys) {
        __shared__ u16 shared_order[TILE_SIZE];
        order = shared_order;
        len = min(u64(pair.end), get_tile_start() + TILE_SIZE) - start;
        left_start = start == pair.begin ? 0 : pass.splits[blockIdx.x];
        right_start = start - pair.begin - left_start;
        left_len = start + len == pair.end ? pair.middle - pair.begin : pass.splits[blockIdx.x + 1];
        left_len -= left_start;
        K loaded[ITEMS_PER_THREAD];
        const K *left = pair.left + left_start, *right = pair.right + right_start - left_len;
        FOR_BLOCK_STRIPED(k, j) if (j < len) loaded[k] = (j < left_len ? left : right)[j];
        __syncthreads();
        FOR_BLOCK_STRIPED(k, j) if (j < len) keys[j] = loaded[k];
        __syncthreads();
        const u32 diagonal = min(threadIdx.x * ITEMS_PER_THREAD, len);
        u32 a = find_split(keys, left_len, keys + left_len, len - left_len, diagonal);
        u32 b = left_len + diagonal - a;
#pragma unroll
        for (u32 k = 0; k < ITEMS_PER_THREAD; k++)
            if (diagonal + k < len)
                order[diagonal + k] = b == len || (a < left_len && keys[a] <= keys[b]) ? a++ : b++;
        __syncthreads();
    }

    __device__ K get_key(u32 j) const { return keys[order[j]]; }

    // Returns the index of merged entry `j` in the input of this pass.
    __device__ u32 get_input_index(u32 j) const {
        const u32 i = order[j];
        const u32 left_base = pair.begin + left_start;
        return i + (i < left_len ? left_base : pair.middle + right_start - left_len);
    }

    // Whether the preceding merged entry, which may be in the previous tile, has the same key.
    __device__ bool is_duplicate(u32 j) const {
        if (j > 0) return get_key(j - 1) == get_key(j);
        return (left_start && pair.left[left_start - 1] == get_key(0)) ||
               (right_start && pair.right[right_start - 1] == get_key(0));
    }

    // Calls `visit` with the input index of each entry after this range that has `last_key`.
    template <class F> __device__ void visit_trailing_duplicates(K last_key, F visit) const {
        auto visit_sequence = [&](const K *sequence, u32 i, u32 begin, u32 end) {
            for (; begin + i < end && sequence[i] == last_key; i++) visit(begin + i);
        };
        visit_sequence(pair.left, left_start + left_len, pair.begin, pair.middle);
        visit_sequence(pair.right, right_start + len - left_len, pair.middle, pair.end);
    }
};

template <class K> __device__ u32 get_position(const MergePass<K> &pass, u32 input_index) {
    return pass.positions ? pass.positions[input_index] : input_index;
}

template <class K> struct MergePairsArgs {
    MergePass<K> pass;
    K *output_keys;
    u32 *output_positions;
};

template <class K>
__global__ void __launch_bounds__(BLOCK_SIZE, 5) merge_pairs(const MergePairsArgs<K> args) {
    __shared__ K shared_keys[TILE_SIZE];
    // A tile may overlap several pairs.
    for (u32 start = get_tile_start();
         start < get_tile_start() + get_tile_len(args.pass.entry_count);) {
        const MergedRange<K> range(args.pass, start, shared_keys);
        u32 positions[ITEMS_PER_THREAD];
        FOR_BLOCK_STRIPED(k, j) if (j < range.len)
            positions[k] = get_position(args.pass, range.get_input_index(j));
        FOR_BLOCK_STRIPED(k, j) if (j < range.len) {
            args.output_keys[start + j] = range.get_key(j);
            args.output_positions[start + j] = positions[k];
        }
        start += range.len;
    }
}
