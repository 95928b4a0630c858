// The forward pass and the data gradient of the direct convolution.

constexpr int MAX_CHANNELS = 64;

// A block computes a group of channels for 32 tiles. Its warps divide the channels of x.
__global__ void __launch_bounds__(32 * WARP_COUNT, 4)
    convolve(const __grid_constant__ ConvArgs args) {
    await_earlier_kernels();
    typedef Pack<TILE_WIDTH> Row;
    constexpr int ROW_COUNT = GROUP_LEN * TILE_HEIGHT;
    // It holds the weights by channel of x, tap and channel of y, and then the sums of each warp.
    __shared__ Row shared[WARP_COUNT][ROW_COUNT][32];
    static_assert(sizeof(shared) >= MAX_CHANNELS * TAPS * GROUP_LEN * sizeof(float));
    float *weights = reinterpret_cast<float *>(shared);
    const unsigned lane = threadIdx.x, warp = threadIdx.y, first_channel = blockIdx.y * GROUP_LEN;
#pragma unroll 3
    for (unsigned i = warp * 32 + lane; i < args.x_channel_count * TAPS * GROUP_LEN;
         i += 32 * WARP_COUNT) {
        const unsigned k = first_channel + i % GROUP_LEN, c = i / GROUP_LEN / TAPS,
                       tap = i / GROUP_LEN % TAPS;
        const unsigned source = args.is_transposed
                                    ? (c * args.y_channel_count + k + 1) * TAPS - 1 - tap
                                    : (k * args.x_channel_count + c) * TAPS + tap;
        weights[i] = args.factor[source];
    }
    __syncthreads();

    const unsigned index = blockIdx.x * 32 + lane;
    const Tile tile(args, min(index, args.tile_count - 1));
    Row sums[ROW_COUNT] = {};
#pragma unroll 1
    for (unsigned c = warp; c < args.x_channel_count; c += WARP_COUNT) {
        const Patch patch(args, tile, c);
#pragma unroll
        for (int i = 0; i < TAPS * GROUP_LEN; i += 4) {
            const Pack<4> pack = *reinterpret_cast<Pack<4> *>(weights + c * TAPS * GROUP_LEN + i);
            const int tap = i / GROUP_LEN;
#pragma unroll
            for (int r = 0; r < 4 * TILE_HEIGHT; r++)
#pragma unroll
                for (int j = 0; j < TILE_WIDTH; j++)
                    sums[i % GROUP_LEN * TILE_HEIGHT + r].values[j] +=
                        pack.values[r / TILE_HEIGHT] *
                        patch.values[r % TILE_HEIGHT + tap / 3][j + tap % 3];
        }
    }
    __syncthreads();
#pragma unroll
    for (int r = 0; r < ROW_COUNT; r++) shared[warp][r][lane] = sums[r];
    __syncthreads();
    if (index >= args.tile_count) return;
#pragma unroll
    for (int i = 0; i < ROW_COUNT / WARP_COUNT; i++) {
        const unsigned r = warp * (ROW_COUNT / WARP_COUNT) + i;
        Row total = shared[0][r][lane];
#pragma unroll
        for (int other = 1; other < WARP_COUNT; other++) total = total + shared[other][r][lane];
        const unsigned offset =
            tile.get_offset(args, args.y_channel_count, first_channel + r / TILE_HEIGHT);
        *reinterpret_cast<Row *>(args.output + offset + r % TILE_HEIGHT * args.width) = total;
    }
}
