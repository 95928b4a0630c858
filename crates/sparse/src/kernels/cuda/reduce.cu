// Reduction by key. A segment is the consecutive sorted entries that have the same key.

// The values of all runs, and their reduction. If `factor_count` is 0, each segment is summed.
// Otherwise segments of that length are multiplied, and shorter ones are dropped.
template <class V> struct Reducer {
    const Run *runs;
    u64 run_count, factor_count;

    __device__ V load_value(u32 position, u64 width = 1, u64 column = 0) const {
        const Run &run = runs[find_run(runs, run_count, position)];
        return static_cast<const V *>(run.values)[(position - run.start) * width + column];
    }

    __device__ V reduce_pair(V a, V b) const { return factor_count ? mul(a, b) : add(a, b); }
};

template <class K, class V> struct MergeReduceScalarsArgs {
    MergePass<K> pass;
    Reducer<V> reducer;
    K *output_keys;
    V *output_values;
};

// The last merge pass fused with the reduction, for entries that have one value.
template <class K, class V>
__global__ void __launch_bounds__(BLOCK_SIZE, sizeof(K) + sizeof(V) <= 12 ? 5 : 2)
merge_reduce_scalars(const MergeReduceScalarsArgs<K, V> args) {
    __shared__ union { K keys[TILE_SIZE]; V values[TILE_SIZE]; } storage;
    __shared__ bool is_duplicate[TILE_SIZE];
    const MergedRange<K> range(args.pass, get_tile_start(), storage.keys);
    u32 positions[ITEMS_PER_THREAD], output_masks[ITEMS_PER_THREAD], warp_total = 0, block_total;
    K keys[ITEMS_PER_THREAD];
    V results[ITEMS_PER_THREAD];
    // Separate loops issue a thread's independent loads together, so that their latencies overlap.
    FOR_WARP_STRIPED(k, j) if (j < range.len)
        positions[k] = get_position(args.pass, range.get_input_index(j));
    FOR_WARP_STRIPED(k, j) if (j < range.len) results[k] = args.reducer.load_value(positions[k]);
    FOR_WARP_STRIPED(k, j) if (j < range.len)
        keys[k] = range.get_key(j), is_duplicate[j] = range.is_duplicate(j);
    __syncthreads();
    FOR_WARP_STRIPED(k, j) if (j < range.len) storage.values[j] = results[k];
    __syncthreads();
    FOR_WARP_STRIPED(k, j) {
        // The thread that has a segment's first entry reduces the whole segment.
        u32 segment_len = j < range.len && !is_duplicate[j];
        auto accumulate = [&](V value) {
            results[k] = args.reducer.reduce_pair(results[k], value), segment_len++;
        };
        while (segment_len && j + segment_len < range.len && is_duplicate[j + segment_len])
            accumulate(storage.values[j + segment_len]);
        if (segment_len && j + segment_len == range.len)
            range.visit_trailing_duplicates(keys[k], [&](u32 input_index) {
                accumulate(args.reducer.load_value(get_position(args.pass, input_index)));
            });
        output_masks[k] =
            __ballot_sync(~0u, segment_len >= max(u32(args.reducer.factor_count), 1u));
        warp_total += __popc(output_masks[k]);
    }
    u32 output_start = scan_block(get_lane() == 31 ? warp_total : 0, block_total);
    output_start += scan_grid(args.pass.tile_status, blockIdx.x, block_total);
    FOR_WARP_STRIPED(k, j) {
        const u32 i = output_start + count_preceding_lanes(output_masks[k]);
        if (output_masks[k] >> get_lane() & 1)
            args.output_keys[i] = keys[k], args.output_values[i] = results[k];
        output_start += __popc(output_masks[k]);
    }
}

template <class K> struct FindSegmentsArgs {
    const K *keys;
    u64 entry_count, factor_count;
    u64 *tile_status;
    K *segment_keys;
    u32 *segment_starts;
};

// Writes the key and the start of each segment that `Reducer` does not drop.
template <class K>
__global__ void __launch_bounds__(BLOCK_SIZE) find_segments(const FindSegmentsArgs<K> args) {
    const u64 first = get_tile_start() + threadIdx.x * ITEMS_PER_THREAD;
    u32 head_flags = 0, block_total;
    for (u64 i = first; i < min(first + ITEMS_PER_THREAD, args.entry_count); i++) {
        // For a sum this is the previous entry; for a product, the segment's last one.
        const u64 other = i + args.factor_count - 1;
        const bool is_equal = other < args.entry_count && args.keys[other] == args.keys[i];
        head_flags |= u32(is_equal == (args.factor_count != 0)) << (i - first);
    }
    u32 segment = scan_block<u32>(__popc(head_flags), block_total);
    segment += scan_grid(args.tile_status, blockIdx.x, block_total);
    for (; head_flags; head_flags &= head_flags - 1, segment++) {
        args.segment_starts[segment] = first + __ffs(head_flags) - 1;
        args.segment_keys[segment] = args.keys[args.segment_starts[segment]];
    }
}

template <class V> struct ReduceRowsArgs {
    Reducer<V> reducer;
    const u32 *positions, *segment_starts;
    u64 entry_count, segment_count, width;
    V *output_values;
};

// Reduces each segment, for entries that have `width` values.
template <class V> __global__ void reduce_rows(const ReduceRowsArgs<V> args) {
    FOR_GRID_STRIDE(i, args.segment_count * args.width) {
        const u64 segment = i / args.width, column = i - segment * args.width;
        const u64 start = args.segment_starts[segment];
        const u64 next_start =
            segment + 1 < args.segment_count ? args.segment_starts[segment + 1] : args.entry_count;
        auto load_value = [&](u64 entry) {
            return args.reducer.load_value(args.positions[entry], args.width, column);
        };
        V result = load_value(start);
        for (u64 entry = start + 1;
             entry < (args.reducer.factor_count ? start + args.reducer.factor_count : next_start);
             entry++)
            result = args.reducer.reduce_pair(result, load_value(entry));
        args.output_values[i] = result;
    }
}
