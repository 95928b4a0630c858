//! Dense and sparse matrix products.

use hetu_ops::matmul;
use hetu_ops::sparse::CsrMatrix;

use crate::boundary::to_usize;
use crate::hetu::exports::Export;
use crate::hetu::parameters::*;

pub const EXPORTS: &[Export] = exports! {
    Exit,
    DLGpuMatrixMultiply = |
        a: Input, transpose_a: i32, b: Input, transpose_b: i32, c: Output, stream: Stream
    | {
        matmul::multiply_matrices([a, b], [transpose_a != 0, transpose_b != 0], c, stream)
    },
    DLGpuBatchMatrixMultiply = |
        a: Input, transpose_a: i32, b: Input, transpose_b: i32, c: Output, stream: Stream
    | {
        matmul::multiply_matrices([a, b], [transpose_a != 0, transpose_b != 0], c, stream)
    },
    /// `c = a b + bias`, where `bias` has one element for each column of `c`.
    DLGpuLinear = |
        a: Input, transpose_a: i32, b: Input, transpose_b: i32, bias: Input, c: Output,
        stream: Stream
    | {
        let is_transposed = [transpose_a != 0, transpose_b != 0];
        matmul::multiply_and_add([a, b, bias], is_transposed, [1.0; 2], c, stream)
    },
    /// `c = alpha * a b + beta * addend`, where `addend` is broadcast to the shape of `c`.
    DLGpuAddmm = |
        addend: Input, a: Input, b: Input, alpha: f32, beta: f32, c: Output, stream: Stream
    | {
        matmul::multiply_and_add([a, b, addend], [false; 2], [alpha, beta], c, stream)
    },
    /// `c = alpha * a b + beta * addend` over the last two axes.
    DLGpuBaddbmm = |
        addend: Input, a: Input, b: Input, alpha: f32, beta: f32, c: Output, stream: Stream
    | {
        matmul::multiply_and_add([a, b, addend], [false; 2], [alpha, beta], c, stream)
    },
    /// `offsets` and `columns` are int32 arrays.
    CuSparse_DLGpuCsrmv = |
        values: Input, offsets: IntInput, columns: IntInput, height: i32, width: i32,
        transposed: i32, x: Input, y: Output, stream: Stream
    | {
        let shape = [to_usize(height, "height")?, to_usize(width, "width")?];
        CsrMatrix { values, offsets, columns, shape, is_transposed: transposed != 0 }
            .multiply_vector(x, y, stream)
    },
    /// Unless `start` is -1, only the columns in [`start`, `end`) contribute, and column `start` is
    /// multiplied by row 0 of `b`.
    CuSparse_DLGpuCsrmm = |
        values: Input, offsets: IntInput, columns: IntInput, height: i32, width: i32,
        transposed: i32, b: Input, transpose_b: i32, c: Output, start: i32, end: i32, stream: Stream
    | {
        let shape = [to_usize(height, "height")?, to_usize(width, "width")?];
        let column_range = match start {
            -1 => None,
            _ => Some(to_usize(start, "start")?..to_usize(end, "end")?),
        };
        CsrMatrix { values, offsets, columns, shape, is_transposed: transposed != 0 }
            .multiply_matrix(b, transpose_b != 0, column_range, c, stream)
    },
};
