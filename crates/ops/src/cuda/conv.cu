// Direct convolution with 3 x 3 filters, stride 1 and padding 1. A thread works on tiles of 2 x 4
// pixels and on 8 channels of y, so each value that it loads takes part in many products.

constexpr int TILE_HEIGHT = 2, TILE_WIDTH = 4, GROUP_LEN = 8, TAPS = 9;
constexpr int WARP_COUNT = 4;

struct ConvArgs {
    const float *x;
    const float *factor;  // the filters, or dy for the filter gradient
    float *output;
    Divisor tiles_per_row, tiles_per_column;
    unsigned tile_count, height, width, x_channel_count, y_channel_count;
    // For the data gradient, where x holds dy: swaps the filters' channel axes, and rotates them.
    bool is_transposed;
};

struct Tile {
    unsigned image, row, column;

    __device__ Tile(const ConvArgs &args, unsigned index) : image(index) {
        column = args.tiles_per_row.divmod(image) * TILE_WIDTH;
        row = args.tiles_per_column.divmod(image) * TILE_HEIGHT;
    }

    __device__ unsigned get_offset(const ConvArgs &args, unsigned channel_count,
                                   unsigned channel) const {
        return ((image * channel_count + channel) * args.height + row) * args.width + column;
    }
};

// A tile of one channel of x, with a border of one pixel.
struct Patch {
    float values[TILE_HEIGHT + 2][TILE_WIDTH + 2];

    __device__ Patch(const ConvArgs &args, Tile tile, unsigned channel) {
        const float *start = args.x + tile.get_offset(args, args.x_channel_count, channel);
#pragma unroll
        for (int i = 0; i < TILE_HEIGHT + 2; i++) {
            const float *row = start + (i - 1) * int(args.width);
            const bool has_row = i == 0 ? tile.row > 0
                                        : i <= TILE_HEIGHT || tile.row + TILE_HEIGHT < args.height;
            float4 middle = make_float4(0, 0, 0, 0);
            if (has_row) middle = *reinterpret_cast<const float4 *>(row);
            values[i][0] = has_row && tile.column > 0 ? row[-1] : 0;
            values[i][1] = middle.x, values[i][2] = middle.y;
            values[i][3] = middle.z, values[i][4] = middle.w;
            values[i][5] = has_row && tile.column + TILE_WIDTH < args.width ? row[TILE_WIDTH] : 0;
        }
    }
};
