// Adds scaled rows to the rows of a table that a few ids select, without atomics or a sort.

struct IndexAddArgs {
    float *table;
    const float *rows;
    const int *ids;
    unsigned *bad_index_flag;  // null if the ids are int32, and otherwise they are float32
    unsigned id_count;
    u64 width, table_row_count;
    float scale;
};

// Returns the row index of a float32 id. If it is out of range, sets the flag and returns -1.
__device__ inline i64 decode_float_id(float id, u64 row_count, unsigned *bad_index_flag) {
    if (id >= 0 && id < 0x1p63f && u64(id) < row_count) return id;
    *bad_index_flag = 1;
    return -1;
}

__device__ inline i64 read_id(const IndexAddArgs &args, unsigned position) {
    const int bits = args.ids[position];
    if (!args.bad_index_flag) return bits;
    return decode_float_id(__int_as_float(bits), args.table_row_count, args.bad_index_flag);
}

// A warp takes 32 packs of the row at position blockIdx.y. If that is the first position of its id,
// the warp sums the rows of all equal ids in ascending order. `width` is in packs.
template <int V> __global__ void index_add(const IndexAddArgs args) {
    await_earlier_kernels();
    constexpr int BATCH_SIZE = 8;
    const unsigned lane = threadIdx.x % 32, position = blockIdx.y;
    const i64 id = read_id(args, position);
    if (u64(id) >= args.table_row_count) return;
    const u64 column = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const bool has_column = column < args.width;

    // There are at most 1024 ids. Lane i keeps the matches among ids 32 i to 32 i + 31.
    unsigned matches = 0;
#pragma unroll 8
    for (unsigned word = 0; word * 32 < args.id_count; word++) {
        const unsigned other = word * 32 + lane;
        const bool is_equal = read_id(args, min(other, args.id_count - 1)) == id;
        const unsigned bits = __ballot_sync(~0u, is_equal && other < args.id_count);
        if (word == lane) matches = bits;
    }
    unsigned words = __ballot_sync(~0u, matches != 0);
    const unsigned first_word = __ffs(words) - 1;
    if (first_word * 32 + __ffs(__shfl_sync(~0u, matches, first_word)) - 1 != position) return;

    Pack<V> *target = reinterpret_cast<Pack<V> *>(args.table) + id * args.width + column;
    const Pack<V> *rows = reinterpret_cast<const Pack<V> *>(args.rows) + column;
    const Pack<V> initial = has_column ? *target : Pack<V>(0);
    Pack<V> sum(0);
    for (; words; words &= words - 1) {
        const unsigned word = __ffs(words) - 1;
        for (unsigned bits = __shfl_sync(~0u, matches, word); bits;) {
            Pack<V> terms[BATCH_SIZE];
#pragma unroll
            for (int k = 0; k < BATCH_SIZE; k++, bits &= bits - 1)
                terms[k] = bits && has_column ? rows[(word * 32 + __ffs(bits) - 1) * args.width]
                                              : Pack<V>(0);
#pragma unroll
            for (int k = 0; k < BATCH_SIZE; k++) sum = sum + terms[k];
        }
    }
    if (has_column) *target = initial + sum * Pack<V>(args.scale);
}

struct ConvertIdsArgs {
    int *output;
    const float *ids;
    unsigned *bad_index_flag;
    u64 id_count, table_row_count;
};

__global__ void convert_ids(const ConvertIdsArgs args) {
    await_earlier_kernels();
    GRID_STRIDE_LOOP(i, args.id_count)
        args.output[i] = decode_float_id(args.ids[i], args.table_row_count, args.bad_index_flag);
}
