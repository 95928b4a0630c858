//! Reshaping, broadcasting, repetition, rolling and transposition.

use hetu_core::Result;
use hetu_core::device::Stream;

use crate::cuda::CudaStream;
use crate::cuda::elementwise_ops::IDENTITY;
use crate::cuda::remap::{Mapping, remap_elements};
use crate::reduce::compute_sum;
use crate::tensor::shape::{ensure_shape, get_common_ndim, normalize_axis};
use crate::tensor::{Contiguous, Dims, View, copy_elements, read_i32_values};

/// From this many elements on, a tiled transpose saves more time than reading its table costs.
const MIN_ELEMENTS_TO_READ_TABLE: usize = 1 << 23;

/// Copies the elements in row-major order.
pub fn reshape_array(input: &View, output: &View, stream: Option<Stream>) -> Result<()> {
    // Launching a kernel takes less time than queueing a memcpy.
    if output.location().cuda_device().is_some()
        && (input.element_size(), input.element_count())
            == (output.element_size(), output.element_count())
        && let Some(span) = input.as_span()
    {
        return IDENTITY.apply([output], [&output.to_contiguous_in(span)], [], stream);
    }
    copy_bits(input, output, stream)
}

pub(super) fn copy_bits(input: &View, output: &View, stream: Option<Stream>) -> Result<()> {
    copy_elements(&*input.view_bits_as(output.dtype())?, output, stream)
}

/// Broadcasts `input` along the `new_axes` of `output`, or by NumPy's rule if that is `None`.
pub fn broadcast_array(
    input: &View,
    new_axes: Option<&[i32]>,
    output: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let input = match new_axes {
        Some(new_axes) => input.broadcast_axes(output.shape(), &normalize_axes(output, new_axes)?),
        None => input.broadcast_to(output.shape()),
    }?;
    match output.location().cuda_device() {
        Some(_) => IDENTITY.apply([output], [&*input.view_bits_as(output.dtype())?], [], stream),
        None => copy_bits(&input, output, stream),
    }
}

/// `table` holds 1 for each axis of `output` along which `input` is broadcast. A longer table
/// describes the result of [`repeat_array`] with each repeated axis split in two.
pub fn broadcast_by_table(
    input: &View,
    table: &View,
    output: &View,
    stream: Option<Stream>,
) -> Result<()> {
    if table.element_count() > output.ndim() {
        return repeat_array(input, output, stream);
    }
    if input.ndim() == output.ndim() || input.element_count() == 1 {
        return broadcast_array(input, None, output, stream);
    }
    if let Some(kept_axes) = find_unique_axes(input.shape(), output.shape())
        && kept_axes.is_sorted()
    {
        let new_axes = (0..output.ndim()).filter(|axis| !kept_axes.contains(axis));
        let new_axes: Dims<_> = new_axes.map(|axis| axis as i32).collect();
        return broadcast_array(input, Some(&new_axes), output, stream);
    }
    let cuda = CudaStream::from_stream(stream)?;
    remap_elements(input, output, Mapping::BroadcastByTable(table), cuda)
}

/// Tiles `output` with copies of `input`, whose axes correspond to its last ones.
pub fn repeat_array(input: &View, output: &View, stream: Option<Stream>) -> Result<()> {
    let (output, repeat_axes) = split_repeats(output, input.shape())?;
    broadcast_array(input, Some(&repeat_axes), &output, stream)
}

pub fn run_repeat_backward(dy: &View, dx: &View, stream: Option<Stream>) -> Result<()> {
    let (dy, repeat_axes) = split_repeats(dy, dx.shape())?;
    compute_sum(&dy, &repeat_axes, dx, stream)
}

/// Returns `tiled` with separate axes that count the tiles, and those axes.
fn split_repeats<'a>(tiled: &View<'a>, tile_shape: &[usize]) -> Result<(View<'a>, Dims<i32>)> {
    let shape = tiled.shape();
    let new_ndim = shape.len().saturating_sub(tile_shape.len());
    let lengths = shape[new_ndim..].iter().zip(tile_shape);
    ensure!(
        tile_shape.len() <= shape.len()
            && lengths.clone().all(|(len, &tile_len)| len.is_multiple_of(tile_len)),
        "shape {shape:?} is not a multiple of {tile_shape:?} along each of its last axes"
    );
    let (mut view, mut repeat_axes) = (tiled.clone(), (0..new_ndim as i32).collect::<Dims<_>>());
    for (index, (&len, &tile_len)) in lengths.enumerate() {
        let axis = new_ndim + 2 * index;
        view = view.split_axis(axis, &[len / tile_len.max(1), tile_len])?;
        repeat_axes.push(axis as i32);
    }
    Ok((view, repeat_axes))
}

/// Moves the elements by each of `shifts` along the corresponding one of `axes`, and wraps them
/// around. Without `axes`, it shifts the flattened array.
pub fn roll_array(
    input: &View,
    shifts: &[i32],
    axes: Option<&[i32]>,
    output: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let (shape, cuda) = (input.shape(), CudaStream::from_stream(stream)?);
    ensure!(output.shape() == shape, "`y` has shape {:?}; expected {shape:?}", output.shape());
    let Some(axes) = axes else {
        let shape = [1, input.element_count()];
        let src = Contiguous::for_input(input, stream, false)?;
        let dst = Contiguous::for_output(output, stream)?;
        let [src_row, dst_row] =
            [&src, &dst].map(|array| array.to_view().slice_as_matrix(0, shape));
        let axes = Dims::from_elem(1, shifts.len());
        roll_array(&src_row?, shifts, Some(&axes), &dst_row?, stream)?;
        return dst.write_back();
    };
    let mut starts = Dims::from_elem(0, shape.len());
    for (&shift, axis) in shifts.iter().zip(normalize_axes(input, axes)?) {
        let start = starts[axis] as i64 - i64::from(shift);
        starts[axis] = start.rem_euclid(shape[axis].max(1) as i64) as usize;
    }
    remap_elements(input, output, Mapping::Roll { starts: &starts }, cuda)
}

/// Returns the axis of `shape` that has each of `lengths`, if there is exactly one for each.
fn find_unique_axes(lengths: &[usize], shape: &[usize]) -> Option<Dims<usize>> {
    let find_unique_axis = |len| {
        let mut axes = (0..shape.len()).filter(|&axis| shape[axis] == len);
        axes.next().filter(|_| axes.next().is_none())
    };
    lengths.iter().copied().map(find_unique_axis).collect()
}

fn normalize_axes(view: &View, axes: &[i32]) -> Result<Dims<usize>> {
    axes.iter().map(|&axis| normalize_axis(view, axis)).collect()
}

/// Axis `i` of `output` is axis `permutation[i]` of `input`.
pub fn transpose_array(
    input: &View,
    permutation: &[i32],
    output: &View,
    stream: Option<Stream>,
) -> Result<()> {
    copy_permuted(input, &normalize_axes(input, permutation)?, output, stream)
}

/// The last third of `table` holds the permutation.
pub fn transpose_by_table(
    input: &View,
    table: &View,
    output: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let permutation = get_table_section(table, 2, get_common_ndim(input, output)?)?;
    if let Some(permutation) = find_unique_axes(output.shape(), input.shape()) {
        return copy_permuted(input, &permutation, output, stream);
    }
    ensure!(
        input.element_count() == output.element_count(),
        "cannot transpose shape {:?} to {:?}",
        input.shape(),
        output.shape()
    );
    let cuda = CudaStream::from_stream(stream)?;
    if output.element_count() < MIN_ELEMENTS_TO_READ_TABLE {
        return remap_elements(input, output, Mapping::PermuteByTable(&permutation), cuda);
    }
    transpose_array(input, &read_i32_values(&permutation, cuda.stream)?, output, stream)
}

fn copy_permuted(
    input: &View,
    permutation: &[usize],
    output: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let input = input.permute_axes(permutation)?;
    ensure_shape(output, input.shape())?;
    copy_bits(&input, output, stream)
}

/// Hetu's tables for slice and transpose have three sections, each with one value for each axis.
pub(super) fn get_table_section<'a>(
    table: &View<'a>,
    index: usize,
    ndim: usize,
) -> Result<View<'a>> {
    let (actual, expected) = (table.shape(), [3 * ndim]);
    ensure!(actual == expected, "`table` has shape {actual:?} where {expected:?} is expected");
    table.slice_axis(0, index * ndim, ndim)
}
