// Unique ids, and the rows that belong to them. A segment is the run of equal ids in sorted order.
//
// The segment table of `id_count` ids holds the number of segments, the input position of each
// sorted id, and `id_count + 1` segment starts. The starts after the last segment are `id_count`.

struct FindUniqueArgs {
    // Sorted, if there are several tiles. The table then already has the positions.
    SortInput ids;
    u32 *unique_ids, *table;
    u64 *tile_status;
};

template <u32 TILE_SIZE, bool IS_SORTED>
__global__ void __launch_bounds__(TILE_BLOCK_SIZE<TILE_SIZE>)
find_unique(const FindUniqueArgs args) {
    await_earlier_kernels();
    constexpr u32 BLOCK_SIZE = TILE_BLOCK_SIZE<TILE_SIZE>;
    constexpr u32 ITEMS_PER_THREAD = TILE_SIZE / BLOCK_SIZE;
    const InputRow ids(args.ids, 0);
    const u32 id_count = args.ids.len, start = blockIdx.x * TILE_SIZE;
    u32 *positions = args.table + 1, *starts = positions + id_count;
    const u32 *tile_keys = nullptr;
    if constexpr (!IS_SORTED) {
        __shared__ SortedTile<u32, BLOCK_SIZE, ITEMS_PER_THREAD> tile;
        tile.sort_keys(id_count, [&](u32 j) { return ids.load_key(j); });
        FOR_BLOCK_STRIPED(k, j) if (j < id_count) positions[j] = tile.positions[j];
        tile_keys = tile.keys;
    }
    auto load_key = [&](u32 i) { return IS_SORTED ? ids.load_key(i) : tile_keys[i]; };
    u32 keys[ITEMS_PER_THREAD], head_flags = 0;
    FOR_WARP_STRIPED(k, j) {
        const u32 i = min(start + j, id_count - 1);
        keys[k] = load_key(i);
        const bool is_head = (load_key(i - (i > 0)) != keys[k]) | (i == 0);
        head_flags |= u32(is_head && start + j < id_count) << k;
    }
    u32 total, head_count = __shfl_sync(~0u, scan_block<u32>(__popc(head_flags), total), 0);
    if constexpr (IS_SORTED) head_count += scan_grid(args.tile_status, blockIdx.x, total);
    FOR_WARP_STRIPED(k, j) {
        const bool is_head = head_flags >> k & 1;
        const u32 head_mask = __ballot_sync(~0u, is_head), i = start + j;
        const u32 segment = head_count + count_preceding_lanes(head_mask);
        // Each duplicate writes one element of the padding, from the end backward.
        const u32 slot = is_head ? segment : id_count - 1 - (i - segment);
        if (i < id_count) {
            args.unique_ids[slot] = is_head ? ids.order.decode_key(keys[k]) : u32(-1);
            starts[slot] = is_head ? i : id_count;
        }
        if (i == id_count - 1) args.table[0] = segment + is_head, starts[id_count] = id_count;
        head_count += __popc(head_mask);
    }
}

// Long segments are summed with a tree, whose level 0 is the rows in sorted order. A node of the
// next level is the sum of TREE_ARITY aligned nodes, and exists if they are within one segment.
constexpr u32 ARITY_BITS = 5, TREE_ARITY = 1 << ARITY_BITS, MAX_LEVEL_COUNT = 6;

struct SegmentRowsArgs {
    const u32 *table, *unique_ids;
    u32 *bad_index_flag;
    // The rows of each level. Level 0 is the input.
    float *levels[MAX_LEVEL_COUNT];
    float *output;
    // In packs.
    Divisor width;
    // A thread takes one column of one of these groups of rows.
    u64 group_count;
    u32 id_count, top_level, output_row_count;
    float scale;
};

// One column of packs, and the table. A value out of range in the table is clamped and reported.
template <int V> struct SegmentColumn {
    const SegmentRowsArgs &args;
    u64 group, column;
    bool has_invalid_value = false;

    __device__ SegmentColumn(const SegmentRowsArgs &args) : args(args) {
        group = u64(blockIdx.x) * blockDim.x + threadIdx.x;
        column = args.width.divmod(group);
    }
    __device__ ~SegmentColumn() {
        if (has_invalid_value) *args.bad_index_flag = 1;
    }

    __device__ u32 load_clamped(u32 i, u32 limit) {
        const u32 value = args.table[i];
        has_invalid_value |= value > limit;
        return min(value, limit);
    }
    __device__ u32 load_segment_count() { return load_clamped(0, args.id_count); }
    __device__ u32 load_position(u32 i) { return load_clamped(1 + i, args.id_count - 1); }
    __device__ u32 load_start(u32 segment) {
        return load_clamped(1 + args.id_count + segment, args.id_count);
    }

    // Returns the segment of the sorted id `i`. It is below `i` by at most the duplicate count.
    __device__ u32 find_segment(u32 i) {
        const u32 count = max(load_segment_count(), 1u), duplicate_count = args.id_count - count;
        auto ends_before = [&](u32 segment) { return load_start(segment + 1) <= i; };
        return partition_point(i - min(i, duplicate_count), min(i, count - 1), ends_before);
    }

    __device__ Pack<V> &get_pack(float *rows, u32 row) const {
        return reinterpret_cast<Pack<V> *>(rows)[row * args.width.value + column];
    }

    // Adds the nodes from `start` to `end` of `level` to `sum`, in ascending order.
    __device__ void add_nodes(Pack<V> &sum, u32 level, u32 start, u32 end) {
        constexpr u32 BATCH_SIZE = 8;
        float *rows = args.levels[0];
#pragma unroll
        for (u32 i = 1; i < MAX_LEVEL_COUNT; i++) rows = i == level ? args.levels[i] : rows;
#pragma unroll 1
        for (; start < end; start += BATCH_SIZE) {
            u32 indices[BATCH_SIZE];
            Pack<V> terms[BATCH_SIZE];
#pragma unroll
            for (u32 k = 0; k < BATCH_SIZE; k++) {
                indices[k] = min(start + k, end - 1);
                if (level == 0) indices[k] = load_position(indices[k]);
            }
#pragma unroll
            for (u32 k = 0; k < BATCH_SIZE; k++)
                terms[k] = start + k < end ? get_pack(rows, indices[k]) : Pack<V>(0);
#pragma unroll
            for (u32 k = 0; k < BATCH_SIZE; k++) sum = sum + terms[k];
        }
    }

    // Adds the nodes at both ends that have no parent, level by level, as the CPU does.
    __device__ Pack<V> sum_segment(u32 segment) {
        u32 start = load_start(segment), end = load_start(segment + 1);
        Pack<V> sum(0);
        for (u32 level = 0;; level++) {
            const u32 parent_start = (start + TREE_ARITY - 1) / TREE_ARITY;
            const u32 parent_end = end / TREE_ARITY;
            const bool has_parents = level < args.top_level && parent_start < parent_end;
            add_nodes(sum, level, start, has_parents ? parent_start * TREE_ARITY : end);
            if (!has_parents) return sum;
            add_nodes(sum, level, parent_end * TREE_ARITY, end);
            start = parent_start, end = parent_end;
        }
    }
};

// Writes the level above `top_level` to `output`. A group is one of its nodes.
template <int V> __global__ void __launch_bounds__(256) sum_tree_level(const SegmentRowsArgs args) {
    await_earlier_kernels();
    SegmentColumn<V> column(args);
    if (column.group >= args.group_count) return;
    const u32 node = column.group, shift = (args.top_level + 1) * ARITY_BITS;
    if (column.load_start(column.find_segment(node << shift) + 1) < (node + 1) << shift) return;
    Pack<V> sum(0);
    column.add_nodes(sum, args.top_level, node * TREE_ARITY, (node + 1) * TREE_ARITY);
    column.get_pack(args.output, node) = sum;
}

// The first two write one row for each segment, and then rows of zeros. The last adds the scaled
// sum of each segment to the row of its id, and skips an id that is out of range.
enum SegmentReduction { SELECT_FIRST, SUM, ADD_TO_TABLE };

// The segments of a group are far apart, because frequent ids are often adjacent.
template <int V, u32 GROUP_SIZE, SegmentReduction REDUCTION>
__global__ void __launch_bounds__(256, 5) reduce_segments(const SegmentRowsArgs args) {
    await_earlier_kernels();
    SegmentColumn<V> column(args);
    if (column.group >= args.group_count) return;
    const u32 segment_count = column.load_segment_count(), last = args.id_count - 1;
    auto get_segment = [&](u32 k) { return u32(column.group) + k * u32(args.group_count); };
    auto get_output_row = [&](u32 segment) {
        if (REDUCTION != ADD_TO_TABLE) return segment;
        return segment < segment_count ? args.unique_ids[segment] : ~0u;
    };
    auto compute_output = [&](u32 row, Pack<V> sum) {
        if (REDUCTION != ADD_TO_TABLE) return sum;
        return column.get_pack(args.output, row) + Pack<V>(args.scale) * sum;
    };
    // Segments of one row come first, in separate loops so that their loads overlap.
    u32 indices[GROUP_SIZE], rows[GROUP_SIZE], sum_flags = 0;
    Pack<V> packs[GROUP_SIZE];
#pragma unroll
    for (u32 k = 0; k < GROUP_SIZE; k++) {
        const u32 segment = get_segment(k);
        const bool is_segment = segment < segment_count;
        const u32 start = column.load_start(is_segment ? segment : 0);
        const u32 end =
            REDUCTION == SELECT_FIRST ? 0 : column.load_start(is_segment ? segment + 1 : 0);
        indices[k] = min(start, last), rows[k] = get_output_row(segment);
        if (end > start + 1 && rows[k] < args.output_row_count) sum_flags |= 1 << k, rows[k] = ~0u;
    }
#pragma unroll
    for (u32 k = 0; k < GROUP_SIZE; k++) indices[k] = column.load_position(indices[k]);
#pragma unroll
    for (u32 k = 0; k < GROUP_SIZE; k++) {
        packs[k] = Pack<V>(0);
        if (rows[k] < args.output_row_count && get_segment(k) < segment_count)
            packs[k] = compute_output(rows[k], column.get_pack(args.levels[0], indices[k]));
    }
#pragma unroll
    for (u32 k = 0; k < GROUP_SIZE; k++)
        if (rows[k] < args.output_row_count) column.get_pack(args.output, rows[k]) = packs[k];
    for (; sum_flags; sum_flags &= sum_flags - 1) {
        const u32 segment = get_segment(__ffs(sum_flags) - 1), row = get_output_row(segment);
        column.get_pack(args.output, row) = compute_output(row, column.sum_segment(segment));
    }
}

// Copies the row of each segment to all of its positions. A group is consecutive sorted ids.
template <int V, u32 GROUP_SIZE>
__global__ void __launch_bounds__(256) expand_segments(const SegmentRowsArgs args) {
    await_earlier_kernels();
    SegmentColumn<V> column(args);
    if (column.group >= args.group_count) return;
    const u32 start = column.group * GROUP_SIZE, last = args.id_count - 1;
    u32 segment = column.find_segment(start), positions[GROUP_SIZE];
    Pack<V> packs[GROUP_SIZE];
#pragma unroll
    for (u32 k = 0; k < GROUP_SIZE; k++) {
        const u32 i = min(start + k, last);
        positions[k] = column.load_position(i);
        segment = min(segment + (column.load_start(segment + 1) <= i), last);
        packs[k] = column.get_pack(args.levels[0], segment);
    }
#pragma unroll
    for (u32 k = 0; k < GROUP_SIZE; k++)
        if (start + k <= last) column.get_pack(args.output, positions[k]) = packs[k];
}
