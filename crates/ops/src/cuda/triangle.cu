// Lower triangles of square matrices.

constexpr int STRIP_LEN = 16;  // a thread copies one column of this many rows of one matrix

// Row `first_row + r` of a matrix has min(first_len + r, width) elements in the triangle.
struct TriangleArgs {
    float *output;
    const float *input;
    u64 thread_count, packed_len;
    Divisor width, strip_count;
    int first_row, first_len;
};

// Packs the lower triangles of square matrices row by row, or unpacks them and zeros the rest.
template <bool UNPACKS> __global__ void copy_triangles(const __grid_constant__ TriangleArgs args) {
    await_earlier_kernels();
    const int width = args.width.value;
    GRID_STRIDE_LOOP(i, args.thread_count) {
        u64 matrix = i;
        const int column = args.width.divmod(matrix);
        const int start_row = args.strip_count.divmod(matrix) * STRIP_LEN;
        const int row_count = width - start_row, r = start_row - args.first_row;
        const int preceding_rows = max(r, 0);
        const i64 short_rows = min(preceding_rows, width - args.first_len);
        const u64 packed_offset = matrix * args.packed_len + short_rows * args.first_len +
                                  short_rows * (short_rows - 1) / 2 +
                                  (preceding_rows - short_rows) * width + column;
        const u64 matrix_offset = (matrix * width + start_row) * width + column;
        const int first_inside = max(column + 1 - args.first_len, 0) - r;
        auto get_stride = [&](bool is_packed, int k) {
            return !is_packed ? width : r + k < 0 ? 0 : min(args.first_len + r + k, width);
        };

        float values[STRIP_LEN];
        const float *input = args.input + (UNPACKS ? packed_offset : matrix_offset);
#pragma unroll
        for (int k = 0; k < STRIP_LEN; input += get_stride(UNPACKS, k++))
            values[k] = k >= first_inside && k < row_count ? *input : 0;
        float *output = args.output + (UNPACKS ? matrix_offset : packed_offset);
#pragma unroll
        for (int k = 0; k < STRIP_LEN; output += get_stride(!UNPACKS, k++))
            if ((UNPACKS || k >= first_inside) && k < row_count) *output = values[k];
    }
}
