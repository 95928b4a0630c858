//! Reads and assigns slices.

use hetu_core::Result;
use hetu_core::device::Stream;

use super::reshape::{copy_bits, get_table_section, reshape_array};
use crate::cuda::CudaStream;
use crate::cuda::remap::{Mapping, remap_elements};
use crate::tensor::shape::{ensure_shape, get_common_ndim};
use crate::tensor::{Contiguous, Dims, View, fill_converted};

fn ensure_slice_fits(full: &View, starts: &[usize], slice: &View) -> Result<()> {
    let (ndim, full, slice) = (get_common_ndim(full, slice)?, full.shape(), slice.shape());
    ensure!(
        (0..ndim).all(|axis| starts[axis] + slice[axis] <= full[axis]),
        "a slice with shape {slice:?} and starts {starts:?} does not fit into {full:?}"
    );
    Ok(())
}

fn to_usize_starts(starts: &[i64]) -> Result<Dims<usize>> {
    ensure!(starts.iter().all(|&start| start >= 0), "`starts` is {starts:?}; expected 0 or more");
    Ok(starts.iter().map(|&start| start as usize).collect())
}

/// `starts` has an index for each axis of `input`.
pub fn slice_array(
    input: &View,
    starts: &[i64],
    output: &View,
    stream: Option<Stream>,
) -> Result<()> {
    crop_array(input, &to_usize_starts(starts)?, output, stream)
}

pub(crate) fn crop_array(
    input: &View,
    starts: &[usize],
    output: &View,
    stream: Option<Stream>,
) -> Result<()> {
    ensure_slice_fits(input, starts, output)?;
    if input.location().cuda_device().is_some() {
        // Unlike a strided copy, this kernel's stores are vectorized for any row length.
        let cuda = CudaStream::from_stream(stream)?;
        return remap_elements(input, output, Mapping::Crop { starts }, cuda);
    }
    copy_bits(&input.slice_axes(starts, output.shape())?, output, stream)
}

/// `starts` has an index for each axis of `dx`.
pub fn run_slice_backward(
    dy: &View,
    starts: &[i64],
    dx: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let starts = to_usize_starts(starts)?;
    ensure_slice_fits(dx, &starts, dy)?;
    let mapping = Mapping::Pad { starts: &starts, fill_value: 0.0 };
    remap_elements(dy, dx, mapping, CudaStream::from_stream(stream)?)
}

/// The first third of `table` holds the starts.
pub fn slice_by_table(
    input: &View,
    table: &View,
    output: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let starts = get_table_starts(table, input, output)?;
    remap_elements(input, output, Mapping::CropByTable(&starts), CudaStream::from_stream(stream)?)
}

/// The first third of `table` holds the starts.
pub fn run_slice_backward_by_table(
    dy: &View,
    table: &View,
    dx: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let starts = get_table_starts(table, dx, dy)?;
    remap_elements(dy, dx, Mapping::PadByTable(&starts), CudaStream::from_stream(stream)?)
}

fn get_table_starts<'a>(table: &View<'a>, full: &View, slice: &View) -> Result<View<'a>> {
    let (full_shape, slice_shape) = (full.shape(), slice.shape());
    ensure!(
        slice_shape.iter().zip(full_shape).all(|(slice_len, full_len)| slice_len <= full_len),
        "a slice with shape {slice_shape:?} does not fit into {full_shape:?}"
    );
    get_table_section(table, 0, get_common_ndim(full, slice)?)
}

/// Copies `input`, with `value` in the indices `starts..ends` of each axis of `output`.
pub fn fill_slice(
    input: &View,
    value: f32,
    [starts, ends]: [&[i32]; 2],
    output: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let slice = select_ranges(output, starts, ends)?;
    copy_unless_in_place(input, output, stream)?;
    fill_converted(&slice, value, stream)
}

/// [`fill_slice`] with the values of the equally large slice of `source` at `source_starts`.
pub fn assign_slice(
    [input, source]: [&View; 2],
    [starts, ends, source_starts]: [&[i32]; 3],
    output: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let slice = select_ranges(output, starts, ends)?;
    let source_starts: Dims<_> = source_starts.iter().map(|&start| start.into()).collect();
    let source_starts = to_usize_starts(&source_starts)?;
    ensure_slice_fits(source, &source_starts, &slice)?;
    let values = source.slice_axes(&source_starts, slice.shape())?;
    let staged = values.overlaps(output).then(|| Contiguous::for_input(&values, stream, true));
    let staged = staged.transpose()?;
    copy_unless_in_place(input, output, stream)?;
    copy_bits(&staged.as_ref().map_or(values.clone(), Contiguous::to_view), &slice, stream)
}

fn select_ranges<'a>(view: &View<'a>, starts: &[i32], ends: &[i32]) -> Result<View<'a>> {
    let (shape, ranges) = (view.shape(), starts.iter().zip(ends));
    ensure!(
        ranges
            .clone()
            .zip(shape)
            .all(|((&start, &end), &len)| { (0..=end).contains(&start) && end as usize <= len }),
        "`starts` is {starts:?} and `ends` is {ends:?}; expected ranges within shape {shape:?}"
    );
    let (starts, lengths): (Dims<_>, Dims<_>) =
        ranges.map(|(&start, &end)| (start as usize, (end - start) as usize)).unzip();
    view.slice_axes(&starts, &lengths)
}

fn copy_unless_in_place(input: &View, output: &View, stream: Option<Stream>) -> Result<()> {
    ensure_shape(input, output.shape())?;
    output.ensure_writable()?;
    if input.has_same_elements(output) { Ok(()) } else { reshape_array(input, output, stream) }
}
