// Expands the rows of a sparse table that `ids` selects to dense rows.

// Mirrors the struct in sparse_lookup.rs.
struct SparseLookupArgs {
    float *output;
    const float *values;
    const int *rows, *columns, *ids;
    unsigned *bad_index_flag;
    u64 id_count, width;
    i64 nnz, rows_len;
};

// The range of `values` that a row has. It is empty for an id out of range.
struct EntryRange {
    i64 start, end;
};

__device__ EntryRange find_csr_row(const SparseLookupArgs &args, int id) {
    if (id < 0 || id >= args.rows_len - 1) return {0, 0};
    const EntryRange range = {args.rows[id], args.rows[id + 1ll]};
    if (0 <= range.start && range.start <= range.end && range.end <= args.nnz) return range;
    *args.bad_index_flag = 1;
    return {0, 0};
}

// Two binary searches in one loop, so that their loads overlap. Each step halves `len`.
__device__ EntryRange find_coo_row(const SparseLookupArgs &args, int id) {
    EntryRange range = {0, 0};
    for (i64 len = id < 0 ? 0 : args.nnz; len > 0; len /= 2) {
        const i64 half = len / 2;
        if (args.rows[range.start + half] < id) range.start += len - half;
        if (args.rows[range.end + half] <= id) range.end += len - half;
    }
    return range;
}

// Sets `row` to the sums of the entries of each column. The whole warp must call it.
template <int V>
__device__ __forceinline__ void expand_row(const SparseLookupArgs &args, EntryRange range,
                                           float *row, u64 width) {
    constexpr int BATCH_SIZE = 8;
    for (u64 i = threadIdx.x; i < width / V; i += blockDim.x)
        reinterpret_cast<Pack<V> *>(row)[i] = 0.f;
    __syncwarp();
    for (i64 first = range.start + threadIdx.x; first < range.end;
         first += BATCH_SIZE * blockDim.x) {
        const unsigned remaining = min(range.end - first, i64(BATCH_SIZE * 32));
        int columns[BATCH_SIZE];
        float values[BATCH_SIZE];
#pragma unroll
        for (unsigned k = 0; k < BATCH_SIZE; k++) {
            const unsigned offset = min(k * blockDim.x, remaining - 1);
            columns[k] = (args.columns + first)[offset], values[k] = (args.values + first)[offset];
        }
#pragma unroll
        for (unsigned k = 0; k < BATCH_SIZE; k++) {
            if (k * blockDim.x >= remaining) break;
            if (u64(i64(columns[k])) < width) atomicAdd(row + columns[k], values[k]);
            else *args.bad_index_flag = 1;
        }
    }
    __syncwarp();
}

// A row has `blockDim.x` threads of one warp. They assemble it in shared memory if it fits.
template <auto find_row, int V>
__global__ void gather_sparse_rows(const __grid_constant__ SparseLookupArgs args) {
    await_earlier_kernels();
    constexpr unsigned BLOCK_SIZE = 256, ELEMENTS_PER_THREAD = 32;
    __shared__ Pack<V> buffer[BLOCK_SIZE * ELEMENTS_PER_THREAD / V];
    Pack<V> *shared_row = buffer + threadIdx.y * blockDim.x * (ELEMENTS_PER_THREAD / V);
    for (u64 first_row = u64(blockIdx.x) * blockDim.y; first_row < args.id_count;
         first_row += u64(gridDim.x) * blockDim.y) {
        const u64 row = first_row + threadIdx.y, width = row < args.id_count ? args.width : 0;
        const EntryRange range = width ? find_row(args, args.ids[row]) : EntryRange{0, 0};
        float *output = args.output + row * width;
        if (args.width > blockDim.x * ELEMENTS_PER_THREAD) {
            expand_row<V>(args, range, output, width);
        } else {
            expand_row<V>(args, range, shared_row->values, width);
            for (unsigned i = threadIdx.x; i < width / V; i += blockDim.x)
                reinterpret_cast<Pack<V> *>(output)[i] = shared_row[i];
        }
    }
}
