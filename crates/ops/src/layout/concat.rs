//! Concatenation and its gradient.

use hetu_core::Result;
use hetu_core::device::Stream;

use super::reshape::{copy_bits, reshape_array};
use super::slice::crop_array;
use crate::cuda::CudaStream;
use crate::cuda::concat::concat_rows;
use crate::tensor::shape::{get_common_ndim, normalize_axis};
use crate::tensor::{Dims, View};

pub fn concat_arrays(
    inputs: [&View; 2],
    axis: i32,
    output: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let (axis, shape) = (normalize_axis(output, axis)?, output.shape());
    inputs.iter().try_for_each(|input| ensure_concat_input(input, output, axis))?;
    let [a, b] = inputs.map(View::shape);
    ensure!(
        a[axis] + b[axis] == shape[axis],
        "shapes {a:?} and {b:?} do not concatenate to {shape:?} along axis {axis}"
    );
    concat_rows(inputs, shape[..axis].iter().product(), output, CudaStream::from_stream(stream)?)
}

/// Copies the part of `dy` that corresponds to input 0 or 1 of the concatenation.
pub fn run_concat_backward(
    dy: &View,
    axis: i32,
    input_index: i32,
    dx: &View,
    stream: Option<Stream>,
) -> Result<()> {
    ensure!(matches!(input_index, 0 | 1), "`input_index` is {input_index}; expected 0 or 1");
    let axis = normalize_axis(dy, axis)?;
    ensure_concat_input(dx, dy, axis)?;
    let offset = input_index as usize * (dy.shape()[axis] - dx.shape()[axis]);
    crop_axis(dy, axis, offset, dx, stream)
}

/// Copies one input of a concatenation to `offset` along `axis`, and keeps the rest of `output`.
pub fn write_concat_part(
    input: &View,
    axis: i32,
    offset: i32,
    output: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let (axis, offset) = validate_concat_part(input, axis, offset, output)?;
    let part = output.slice_axis(axis, offset, input.shape()[axis])?;
    if part.is_contiguous() && part.address().is_multiple_of(16) {
        return reshape_array(input, &part, stream);
    }
    copy_bits(input, &part, stream)
}

/// The gradient of [`write_concat_part`].
pub fn read_concat_part(
    dy: &View,
    axis: i32,
    offset: i32,
    dx: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let (axis, offset) = validate_concat_part(dx, axis, offset, dy)?;
    crop_axis(dy, axis, offset, dx, stream)
}

/// Returns `axis` and `offset` as indices.
fn validate_concat_part(
    part: &View,
    axis: i32,
    offset: i32,
    whole: &View,
) -> Result<(usize, usize)> {
    let axis = normalize_axis(whole, axis)?;
    ensure_concat_input(part, whole, axis)?;
    let max_offset = whole.shape()[axis] - part.shape()[axis];
    ensure!(
        usize::try_from(offset).is_ok_and(|offset| offset <= max_offset),
        "`offset` is {offset}; expected 0 to {max_offset}"
    );
    Ok((axis, offset as usize))
}

fn crop_axis(
    input: &View,
    axis: usize,
    offset: usize,
    output: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let mut starts = Dims::from_elem(0, input.ndim());
    starts[axis] = offset;
    crop_array(input, &starts, output, stream)
}

fn ensure_concat_input(input: &View, output: &View, axis: usize) -> Result<()> {
    let (ndim, input, output) = (get_common_ndim(output, input)?, input.shape(), output.shape());
    ensure!(
        (0..ndim).all(|i| input[i] == output[i] || (i == axis && input[i] < output[i])),
        "shape {input:?} must equal the concatenated shape {output:?}, except that axis {axis} \
         may be shorter"
    );
    Ok(())
}
