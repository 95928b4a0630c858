// The filter gradient of the direct convolution.

// A warp sums the filters of a group of channels of y and one channel of x, over one of gridDim.x
// splits of the tiles. The output has a copy of the filters for each split.
__global__ void __launch_bounds__(32 * WARP_COUNT, 3)
    sum_filter_gradient(const __grid_constant__ ConvArgs args) {
    await_earlier_kernels();
    const unsigned lane = threadIdx.x, c = blockIdx.z * WARP_COUNT + threadIdx.y,
                   first_channel = blockIdx.y * GROUP_LEN;
    if (c >= args.x_channel_count) return;
    float sums[GROUP_LEN * TAPS] = {};
#pragma unroll 1
    for (unsigned index = blockIdx.x * 32 + lane; index < args.tile_count;
         index += gridDim.x * 32) {
        const Tile tile(args, index);
        const Patch patch(args, tile, c);
        const unsigned offset = tile.get_offset(args, args.y_channel_count, first_channel);
#pragma unroll
        for (int r = 0; r < GROUP_LEN * TILE_HEIGHT; r++) {
            const int k = r / TILE_HEIGHT, i = r % TILE_HEIGHT;
            const auto dy = *reinterpret_cast<const Pack<TILE_WIDTH> *>(
                args.factor + (offset + (k * args.height + i) * args.width));
#pragma unroll
            for (int j = 0; j < TILE_WIDTH; j++)
#pragma unroll
                for (int tap = 0; tap < TAPS; tap++)
                    sums[k * TAPS + tap] += dy.values[j] * patch.values[i + tap / 3][j + tap % 3];
        }
    }
    // In each step a lane keeps one half of its channels, and gets its partner's sums for them.
#pragma unroll
    for (int half = GROUP_LEN / 2; half > 0; half /= 2)
#pragma unroll
        for (int i = 0; i < GROUP_LEN / 2 * TAPS; i++)
            if (i < half * TAPS) {
                const float low = sums[i], high = sums[i + half * TAPS];
                sums[i] = (lane & half ? high : low) +
                          __shfl_xor_sync(~0u, lane & half ? low : high, half);
            }
    const unsigned filter =
        (blockIdx.x * args.y_channel_count + first_channel + lane) * args.x_channel_count + c;
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) {
        for (int distance = GROUP_LEN; distance < 32; distance *= 2)
            sums[tap] += __shfl_xor_sync(~0u, sums[tap], distance);
        if (lane < GROUP_LEN) args.output[filter * TAPS + tap] = sums[tap];
    }
}
