//! Gathers, scatters and interpolation. Indices are float32 values.

use hetu_ops::{indexing, interpolate};

use crate::hetu::exports::Export;
use crate::hetu::parameters::*;

pub const EXPORTS: &[Export] = exports! {
    Exit,
    /// `y[i] = x[indices[i]]`, along the first axis.
    DLGpuIndexing = |x: Input, indices: Input, y: Output, stream: Stream| {
        indexing::gather_rows(x, (indices, None), y, stream)
    },
    DLGpuIndexingGrad = |dy: Input, indices: Input, dx: Output, stream: Stream| {
        indexing::run_gather_rows_backward(dy, (indices, None), dx, stream)
    },
    /// `y[i] = x[first[i], second[i]]`, along the first two axes.
    DLGpuSliceByMatrix = |x: Input, first: Input, second: Input, y: Output, stream: Stream| {
        indexing::gather_rows(x, (first, Some(second)), y, stream)
    },
    DLGpuSliceByMatrixGradient = |
        dy: Input, first: Input, second: Input, dx: Output, stream: Stream
    | {
        indexing::run_gather_rows_backward(dy, (first, Some(second)), dx, stream)
    },
    /// `y[indices[i]] = x[i]` for increasing `i`. The other elements of `y` become 0.
    DLGpuScatter1D = |x: Input, indices: Input, y: Output, stream: Stream| {
        indexing::scatter_rows(x, (indices, None), y, stream)
    },
    /// `dx[i] = dy[indices[i]]`
    DLGpuScatter1DGrad = |dy: Input, indices: Input, dx: Output, stream: Stream| {
        indexing::gather_rows(dy, (indices, None), dx, stream)
    },
    /// For matrices and axis 1, `y[i, j] = x[i, indices[i, j]]`.
    DLGpuGather = |x: Input, indices: Input, y: Output, axis: i32, stream: Stream| {
        indexing::gather_elements(x, indices, axis, y, stream)
    },
    DLGpuGatherGradient = |dy: Input, indices: Input, dx: Output, axis: i32, stream: Stream| {
        indexing::run_gather_backward(dy, indices, axis, dx, stream)
    },
    /// For matrices and axis 1, `target[i, indices[i, j]] = values[i, j]` for increasing `j`.
    DLGpuScatter = |target: Output, axis: i32, indices: Input, values: Input, stream: Stream| {
        indexing::scatter_elements(values, indices, axis, target, stream)
    },
    /// Lists, row by row, the elements `x[..., i, j]` of square matrices with `j <= i + diagonal`.
    DLGpuTrilLookup[6..] = |x: Input, y: Output, diagonal: i32, stream: Stream| {
        indexing::pack_triangles(x, diagonal, y, stream)
    },
    DLGpuTrilLookupGradient[6..] = |dy: Input, dx: Output, diagonal: i32, stream: Stream| {
        indexing::unpack_triangles(dy, diagonal, dx, stream)
    },
    /// Resizes the NCHW images `x` to the height and width of `y`.
    DLGpuBicubicInterpolate = |x: Input, y: Output, align_corners: i32, stream: Stream| {
        interpolate::run_forward(x, align_corners != 0, y, stream)
    },
    DLGpuBicubicInterpolateGradient = |dx: Output, dy: Input, align_corners: i32, stream: Stream| {
        interpolate::run_backward(dy, align_corners != 0, dx, stream)
    },
};
