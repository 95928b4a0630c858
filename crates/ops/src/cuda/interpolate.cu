// Bicubic resizing of image planes. A thread computes one column of a strip of rows in PLANES
// planes. It moves down with a window of four rows of x, so that it filters each input row once.
// The gradient gathers, so it sums in a fixed order.

constexpr int PLANES = 4;
using Planes = Pack<PLANES>;

// Index i of y is at the coordinate (step * i + offset) / denominator - 1 of x.
struct ResizeAxis {
    Divisor step, denominator;
    u64 offset;
    int x_len, y_len;
    float inverse_denominator;
};

struct ResizeArgs {
    float *output;
    const float *input;
    u64 plane_count, thread_count;
    Divisor strip_count, output_width;
    ResizeAxis rows, columns;
    int strip_len;
};

__device__ inline int clamp_index(const ResizeAxis &axis, int x_index) {
    return min(max(x_index, 0), axis.x_len - 1);
}

// The four elements of x that one index of y reads. Those beyond an edge repeat the edge.
struct Taps {
    int first;  // the index of the first, before it is clamped
    int indices[4];
    float weights[4];

    __device__ Taps(const ResizeAxis &axis, int y_index) {
        u64 position = axis.step.value * y_index + axis.offset;
        const float t = unsigned(axis.denominator.divmod(position)) * axis.inverse_denominator;
        // Keys' cubic kernel with a = -3/4, at the distances 1 + t, t, 1 - t and 2 - t.
        const float u = 1 - t;
        weights[0] = -0.75f * t * u * u;
        weights[1] = 1 + t * t * (1.25f * t - 2.25f);
        weights[2] = 1 + u * u * (1.25f * u - 2.25f);
        weights[3] = -0.75f * u * t * t;
        first = int(position) - 2;
#pragma unroll
        for (int k = 0; k < 4; k++) indices[k] = clamp_index(axis, first + k);
    }

    __device__ float get_weight(int x_index) const {
        float sum = 0;
#pragma unroll
        for (int k = 0; k < 4; k++) sum += indices[k] == x_index ? weights[k] : 0;
        return sum;
    }
};

// Returns the first index of y whose coordinate in x is at least `coordinate`, or its length.
__device__ inline int find_y_index(const ResizeAxis &axis, int coordinate) {
    const i64 distance = (coordinate + 1) * i64(axis.denominator.value) - i64(axis.offset);
    if (distance <= 0) return 0;
    u64 index = distance + axis.step.value - 1;
    axis.step.divmod(index);
    return index < u64(axis.y_len) ? index : axis.y_len;
}

// The output elements of one thread, and their input planes. The pointers move with the rows.
struct Strip {
    int column, start_row, end_row, plane_count, input_row = 0, input_width, output_width;
    const float *inputs[PLANES];  // those past the last plane repeat it
    float *output;
    u64 output_size;

    __device__ Strip(const ResizeArgs &args, u64 thread, int input_height, int input_width,
                     int output_height)
        : input_width(input_width), output_width(args.output_width.value) {
        column = args.output_width.divmod(thread);
        start_row = args.strip_count.divmod(thread) * args.strip_len;
        end_row = min(start_row + args.strip_len, output_height);
        const u64 first_plane = thread * PLANES, input_size = u64(input_height) * input_width;
        plane_count = min(args.plane_count - first_plane, u64(PLANES));
        for (int p = 0; p < PLANES; p++)
            inputs[p] = args.input + (first_plane + min(p, plane_count - 1)) * input_size;
        output_size = u64(output_width) * output_height;
        output = args.output + first_plane * output_size + u64(start_row) * output_width + column;
    }

    __device__ void select_input_row(int row) {
        for (const float *&input : inputs) input += i64(row - input_row) * input_width;
        input_row = row;
    }

    __device__ Planes load(int input_column) const {
        Planes values;
        for (int p = 0; p < PLANES; p++) values.values[p] = inputs[p][input_column];
        return values;
    }

    __device__ void store_next_row(Planes values, bool accumulates) {
        if (accumulates)
            for (int p = 0; p < PLANES; p++)
                if (p < plane_count) values.values[p] += output[p * output_size];
        for (int p = 0; p < PLANES; p++)
            if (p < plane_count) output[p * output_size] = values.values[p];
        output += output_width;
    }
};

__device__ inline void advance_window(Planes (&window)[4], Planes last) {
    for (int k = 0; k < 3; k++) window[k] = window[k + 1];
    window[3] = last;
}

__global__ void __launch_bounds__(256) resize_planes(const __grid_constant__ ResizeArgs args) {
    await_earlier_kernels();
    const ResizeAxis &rows = args.rows, &columns = args.columns;
    if (get_thread_index() >= args.thread_count) return;
    Strip strip(args, get_thread_index(), rows.x_len, columns.x_len, rows.y_len);
    const Taps column_taps(columns, strip.column);
    Planes window[4] = {};  // the rows of x before `next_row`, resized horizontally
    for (int row = strip.start_row, next_row = -2; row < strip.end_row; row++) {
        const Taps taps(rows, row);
#pragma unroll 1
        for (next_row = max(next_row, taps.first); next_row < taps.first + 4; next_row++) {
            strip.select_input_row(clamp_index(rows, next_row));
            Planes sum(0);
            for (int k = 0; k < 4; k++)
                sum = sum + strip.load(column_taps.indices[k]) * column_taps.weights[k];
            advance_window(window, sum);
        }
        Planes sum(0);
        for (int k = 0; k < 4; k++) sum = sum + window[k] * taps.weights[k];
        strip.store_next_row(sum, false);
    }
}

// The columns of dy that one pass reads. That is all of them if x is enlarged at most twofold.
constexpr int PASS_WIDTH = 8;
constexpr int PREFETCH_ROWS = 3;

// Stores or adds the terms of the gradient from `count` columns of dy, at most PASS_WIDTH.
__device__ inline void sum_columns(const ResizeArgs &args, Strip strip, int first_column,
                                   int count, bool accumulates) {
    const ResizeAxis &rows = args.rows, &columns = args.columns;
    float weights[PASS_WIDTH];
#pragma unroll
    for (int k = 0; k < PASS_WIDTH; k++)
        weights[k] = k < count ? Taps(columns, first_column + k).get_weight(strip.column) : 0;
    Planes window[4] = {};  // the partial sums of the rows of dx from `row` on
    int row = strip.start_row - 3;
    auto finish_rows = [&](int end_row) {
#pragma unroll 1
        for (; row < end_row; row++) {
            if (row >= strip.start_row) strip.store_next_row(window[0], accumulates);
            advance_window(window, 0);
        }
    };
    for (const float *&input : strip.inputs) input += first_column;
    const int y_end = find_y_index(rows, strip.end_row + 1);
    for (int y_row = find_y_index(rows, strip.start_row - 2); y_row < y_end; y_row++) {
        strip.select_input_row(y_row);
        if (count > 0 && y_row + PREFETCH_ROWS < y_end)
            for (const float *input : strip.inputs)
                prefetch(input + PREFETCH_ROWS * i64(columns.y_len));
        Planes terms[PASS_WIDTH], sum(0);
        for (int k = 0; k < PASS_WIDTH; k++) terms[k] = k < count ? strip.load(k) : 0;
        for (int k = 0; k < PASS_WIDTH; k++) sum = sum + terms[k] * weights[k];
        const Taps taps(rows, y_row);
        finish_rows(taps.indices[0]);
        // The window starts at the first tap. Away from the edges, the others follow it.
        if (taps.indices[3] == row + 3) {
            for (int k = 0; k < 4; k++) window[k] = window[k] + sum * taps.weights[k];
        } else {
            for (int k = 0; k < 3; k++)
                if (row + k <= taps.indices[3])
                    window[k] = window[k] + sum * taps.get_weight(row + k);
        }
    }
    finish_rows(strip.end_row);
}

__global__ void __launch_bounds__(256, 3) resize_gradient(const __grid_constant__ ResizeArgs args) {
    await_earlier_kernels();
    const ResizeAxis &rows = args.rows, &columns = args.columns;
    if (get_thread_index() >= args.thread_count) return;
    const Strip strip(args, get_thread_index(), rows.y_len, columns.y_len, rows.x_len);
    const int start = find_y_index(columns, strip.column - 2),
              end = find_y_index(columns, strip.column + 2);
    for (int first = start; first == start || first < end; first += PASS_WIDTH)
        sum_columns(args, strip, first, end - first, first > start);
}
