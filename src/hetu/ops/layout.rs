//! Layout operators. A `table` is an int32 array on the same device as the data.

use hetu_ops::layout;
use hetu_ops::pad::Padding;

use super::read_i32_list;
use crate::boundary::try_slice;
use crate::hetu::exports::Export;
use crate::hetu::parameters::*;

pub const EXPORTS: &[Export] = exports! {
    Exit,
    DLGpuReshape = |x: Input, y: Output, stream: Stream| layout::reshape_array(x, y, stream),
    DLGpuBroadcastTo = |x: Input, y: Output, stream: Stream| {
        layout::broadcast_array(x, None, y, stream)
    },
    /// `new_axes` lists the axes that `y` has beyond those of `x`; null means the leading axes.
    DLGpuBroadcastShape = |x: Input, y: Output, new_axes: *const i32, stream: Stream| {
        let count = y.ndim().saturating_sub(x.ndim());
        // SAFETY: a non-null `new_axes` has a value for each axis that `y` adds to `x`.
        let new_axes =
            (!new_axes.is_null()).then(|| unsafe { try_slice(new_axes, count, "new_axes") });
        layout::broadcast_array(x, new_axes.transpose()?, y, stream)
    },
    /// `table` holds 1 for each axis of `y` along which `x` is broadcast. If it has more values
    /// than `y` has axes, the result is that of `DLGpuRepeat`.
    DLGpuBroadcastShapeSimple = |
        x: Input, y: Output, _strides: Unused, table: IntInput, stream: Stream
    | {
        layout::broadcast_by_table(x, table, y, stream)
    },
    /// Fills each channel of the images `y` with its element of `x`.
    DLGpuConv2d_broadcast_to = |x: Input, y: Output, stream: Stream| {
        layout::broadcast_array(x, Some(&[0, 2, 3]), y, stream)
    },
    /// Tiles `y` with copies of `x`, whose axes correspond to its last ones.
    DLGpuRepeat = |x: Input, y: Output, stream: Stream| layout::repeat_array(x, y, stream),
    DLGpuRepeatGradient = |dy: Input, dx: Output, stream: Stream| {
        layout::run_repeat_backward(dy, dx, stream)
    },
    /// `shifts` and `axes` have `count` values each. If `axes` is null, it rolls the flattened `x`.
    DLGpuRoll = |
        x: Input, shifts: *const i32, axes: *const i32, count: i32, y: Output, stream: Stream
    | {
        // SAFETY: each list is null or points to `count` values.
        let read_list = |values, name| unsafe { read_i32_list(values, count, name) };
        let axes = (!axes.is_null()).then(|| read_list(axes, "axes")).transpose()?;
        layout::roll_array(x, read_list(shifts, "shifts")?, axes, y, stream)
    },
    DLGpuTranspose = |x: Input, y: Output, permutation: *const i32, stream: Stream| {
        // SAFETY: `permutation` is null or has a value for each axis of `x`.
        let permutation = unsafe { try_slice(permutation, x.ndim(), "permutation") }?;
        layout::transpose_array(x, permutation, y, stream)
    },
    /// The last third of `table` holds the permutation of the axes.
    DLGpuTransposeSimple = |x: Input, y: Output, table: IntInput, stream: Stream| {
        layout::transpose_by_table(x, table, y, stream)
    },
    DLGpuSlice = |x: Input, y: Output, starts: *const i64, stream: Stream| {
        // SAFETY: `starts` is null or has a value for each axis of `x`.
        let starts = unsafe { try_slice(starts, x.ndim(), "starts") }?;
        layout::slice_array(x, starts, y, stream)
    },
    DLGpuSliceGradient = |dy: Input, dx: Output, starts: *const i64, stream: Stream| {
        // SAFETY: `starts` is null or has a value for each axis of `dx`.
        let starts = unsafe { try_slice(starts, dx.ndim(), "starts") }?;
        layout::run_slice_backward(dy, starts, dx, stream)
    },
    /// The first third of `table` holds the starts.
    DLGpuSliceSimple = |x: Input, y: Output, table: IntInput, stream: Stream| {
        layout::slice_by_table(x, table, y, stream)
    },
    DLGpuSliceGradientSimple = |dy: Input, dx: Output, table: IntInput, stream: Stream| {
        layout::run_slice_backward_by_table(dy, table, dx, stream)
    },
    /// Copies `x`, with `value` in the indices from `starts` up to `ends` along each axis.
    DLGpuSliceAssign = |
        x: Input, y: Output, value: f32, starts: *const i32, ends: *const i32, stream: Stream
    | {
        // SAFETY: each list is null or has a value for each axis of `y`.
        let read_list = |values, name| unsafe { try_slice(values, y.ndim(), name) };
        let bounds = [read_list(starts, "starts")?, read_list(ends, "ends")?];
        layout::fill_slice(x, value, bounds, y, stream)
    },
    /// As `DLGpuSliceAssign`, with the values of the slice of `source` at `source_starts`.
    DLGpuSliceAssignMatrix = |
        x: Input, source: Input, y: Output, starts: *const i32, ends: *const i32,
        source_starts: *const i32, stream: Stream
    | {
        // SAFETY: each list is null or has a value for each axis of `y`.
        let read_list = |values, name| unsafe { try_slice(values, y.ndim(), name) };
        let (starts, ends) = (read_list(starts, "starts")?, read_list(ends, "ends")?);
        let bounds = [starts, ends, read_list(source_starts, "source_starts")?];
        layout::assign_slice([x, source], bounds, y, stream)
    },
    /// Copies `x` to the indices from `offset` on along `axis`, and keeps the rest of `y`.
    DLGpuConcatenate = |x: Input, y: Output, axis: i32, offset: i32, stream: Stream| {
        layout::write_concat_part(x, axis, offset, y, stream)
    },
    DLGpuConcatenate_gradient = |dy: Input, dx: Output, axis: i32, offset: i32, stream: Stream| {
        layout::read_concat_part(dy, axis, offset, dx, stream)
    },
    DLGpuConcat = |a: Input, b: Input, y: Output, axis: i32, stream: Stream| {
        layout::concat_arrays([a, b], axis, y, stream)
    },
    /// `input_index` is 0 for the gradient of the first input, and 1 for that of the second.
    DLGpuConcat_gradient = |dy: Input, dx: Output, axis: i32, input_index: i32, stream: Stream| {
        layout::run_concat_backward(dy, axis, input_index, dx, stream)
    },
    /// `widths` holds the padding before and after each of the last axes. `mode` is 0 for the
    /// constant `fill_value`, 1 for reflect (omits the edge), and 2 for symmetric (repeats the
    /// edge).
    DLGpuPad = |
        x: Input, y: Output, widths: *const i32, count: i32, mode: i32, fill_value: i32,
        stream: Stream
    | {
        // SAFETY: `widths` is null or points to `count` values.
        let widths = unsafe { read_i32_list(widths, count, "widths") }?;
        Padding::new(x, y, widths, mode)?.run_forward(x, fill_value, y, stream)
    },
    DLGpuPad_gradient = |
        dy: Input, dx: Output, widths: *const i32, count: i32, mode: i32, stream: Stream
    | {
        // SAFETY: `widths` is null or points to `count` values.
        let widths = unsafe { read_i32_list(widths, count, "widths") }?;
        Padding::new(dx, dy, widths, mode)?.run_backward(dy, dx, stream)
    },
    cpu_Concat_Gradient = |dy: Input, dx: Output, axis: i32, input_index: i32| {
        layout::run_concat_backward(dy, axis, input_index, dx, None)
    },
};
