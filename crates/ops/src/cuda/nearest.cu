// Finds the nearest codeword of each query. A block compares TILE queries with TILE codewords at a
// time: each warp has QUERIES_PER_WARP queries, and each lane one codeword.

constexpr int TILE = 32, WARP_COUNT = 8, QUERIES_PER_WARP = TILE / WARP_COUNT;

struct NearestArgs {
    float *output, *codes;
    const float *queries, *codewords;
    const void *ids;
    unsigned *bad_index_flag;
    u64 query_count, codeword_count, width, code_count;
    bool has_int_ids;
};

using Tile = float[TILE][TILE + 1];

// Elements outside the matrix are 0, which adds nothing to either distance.
__device__ void load_tile(Tile &tile, const float *matrix, u64 row_count, u64 width, u64 first_row,
                          u64 first_column) {
    for (unsigned r = threadIdx.y; r < TILE; r += WARP_COUNT) {
        const u64 row = first_row + r, column = first_column + threadIdx.x;
        tile[r][threadIdx.x] = row < row_count && column < width ? matrix[row * width + column] : 0;
    }
}

// An int32 id out of range is padding; a float32 one is a bad index.
__device__ void store_code(const NearestArgs &args, u64 query, unsigned code) {
    u64 id;
    if (args.has_int_ids) {
        id = i64(static_cast<const int *>(args.ids)[query]);
    } else {
        const LabelPolicy policy{args.bad_index_flag, args.code_count, NO_LABEL, false};
        id = policy.to_class(static_cast<const float *>(args.ids)[query]);
    }
    if (id < args.code_count) args.codes[id] = code;
}

template <bool EUCLIDEAN>
__global__ void __launch_bounds__(TILE * WARP_COUNT)
    find_nearest(const __grid_constant__ NearestArgs args) {
    await_earlier_kernels();
    using Best = ArgMax<unsigned>;  // of the negated distances
    __shared__ Tile queries, codewords;
    const unsigned lane = threadIdx.x, first_in_tile = threadIdx.y * QUERIES_PER_WARP;
    for (u64 first_query = u64(blockIdx.x) * TILE; first_query < args.query_count;
         first_query += u64(gridDim.x) * TILE) {
        u64 best[QUERIES_PER_WARP] = {};
        for (u64 first_code = 0; first_code < args.codeword_count; first_code += TILE) {
            float distances[QUERIES_PER_WARP] = {};
            for (u64 column = 0; column < args.width; column += TILE) {
                __syncthreads();
                load_tile(queries, args.queries, args.query_count, args.width, first_query, column);
                load_tile(codewords, args.codewords, args.codeword_count, args.width, first_code,
                          column);
                __syncthreads();
#pragma unroll
                for (int c = 0; c < TILE; c++)
#pragma unroll
                    for (int q = 0; q < QUERIES_PER_WARP; q++) {
                        const float a = queries[first_in_tile + q][c], b = codewords[lane][c];
                        distances[q] += EUCLIDEAN ? (a - b) * (a - b) : a * b;
                    }
            }
            if (const u64 code = first_code + lane; code < args.codeword_count)
#pragma unroll
                for (int q = 0; q < QUERIES_PER_WARP; q++)
                    best[q] = Best::combine(best[q], Best::map(-distances[q], code));
        }
#pragma unroll
        for (int q = 0; q < QUERIES_PER_WARP; q++) {
            for (int half = TILE / 2; half > 0; half /= 2)
                best[q] = Best::combine(best[q], __shfl_xor_sync(~0u, best[q], half));
            const u64 query = first_query + first_in_tile + q, code = Best::finish(best[q]);
            if (query >= args.query_count) continue;
            for (u64 column = lane; column < args.width; column += TILE)
                args.output[query * args.width + column] =
                    args.codewords[code * args.width + column];
            if (lane == 0) store_code(args, query, code);
        }
    }
}
