// Writes the scale and the offset that map each row's range to all unsigned codes. Then it
// quantizes the row, which is still in the cache.

// Mirrors the struct in calibrate.rs.
struct CalibrateArgs {
    void *codes;
    float *pairs;
    const float *values;
    u64 row_count, width;
    Seed seed;
};

// A row has `blockDim.x` threads of one warp.
template <class T, int V>
__global__ void calibrate_and_quantize(const __grid_constant__ CalibrateArgs args) {
    await_earlier_kernels();
    const Pack<V> *values = reinterpret_cast<const Pack<V> *>(args.values);
    const u64 packs_per_row = args.width / V;
    for (u64 first_row = u64(blockIdx.x) * blockDim.y; first_row < args.row_count;
         first_row += u64(gridDim.x) * blockDim.y) {
        const u64 row = first_row + threadIdx.y, start = row * packs_per_row;
        const u64 end = row < args.row_count ? start + packs_per_row : start;
        float low = FLOAT_INFINITY, high = -FLOAT_INFINITY;
#pragma unroll 4
        for (u64 i = start + threadIdx.x; i < end; i += blockDim.x) {
            const Pack<V> pack = values[i];
            for (float value : pack.values) low = fminf(low, value), high = fmaxf(high, value);
        }
        for (int distance = blockDim.x / 2; distance > 0; distance /= 2) {
            low = fminf(low, __shfl_xor_sync(~0u, low, distance));
            high = fmaxf(high, __shfl_xor_sync(~0u, high, distance));
        }
        const float scale = (high - low) / CodeRange<T>::MAX;
        if (threadIdx.x == 0 && start < end)
            args.pairs[2 * row] = scale, args.pairs[2 * row + 1] = low;
        for (u64 i = start + threadIdx.x; i < end; i += blockDim.x) {
            const Pack<V> pack = values[i];
            Pack<V, T> codes;
            const RngState block(args.seed, i * V / 4);
#pragma unroll
            for (int j = 0; j < V; j++) {
                const RngState rng = block.select_lane(V == 4 ? j : i % 4);
                quantize_uniformly(codes.values[j], pack.values[j], scale, low, true, rng);
            }
            static_cast<Pack<V, T> *>(args.codes)[i] = codes;
        }
    }
}
