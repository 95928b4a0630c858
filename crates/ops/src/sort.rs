//! Sorting and top-k of float32 values. Indices are float32 too.
//!
//! Equal values keep their order. -0 equals 0, and NaN is greater than every number.

use hetu_core::Result;
use hetu_core::device::Stream;

use crate::cuda::sort::{KeyOrder, SortInput, SortOutput};
use crate::cuda::{self, CudaStream};
use crate::tensor::operands::{InPlace, with_contiguous};
use crate::tensor::shape::{ensure_shape, normalize_axis, split_last_axis};
use crate::tensor::{Dims, View};

/// float32 represents every index of an axis up to this length.
const MAX_AXIS_LEN: usize = 1 << f32::MANTISSA_DIGITS;

/// Writes the values of `x` in sorted order along `axis`, and their indices.
pub fn sort_axis(
    x: &View,
    sorted: &View,
    indices: &View,
    axis: i32,
    is_descending: bool,
    stream: Option<Stream>,
) -> Result<()> {
    let (axis, cuda) = (normalize_axis(x, axis)?, CudaStream::from_stream(stream)?);
    let (len, shape) = (x.shape()[axis], x.shape());
    ensure_axis_len(len)?;
    for (name, output) in [("sorted", sorted), ("indices", indices)] {
        let actual = output.shape();
        ensure!(actual == shape, "`{name}` has shape {actual:?}; expected that of `x`, {shape:?}");
    }
    if x.element_count() == 0 {
        return Ok(());
    }
    let row_count = x.element_count() / len;
    let order = KeyOrder::for_floats(is_descending);
    let sort_rows = |outputs: [&View; 2], x: &View| {
        with_contiguous(outputs, [x], InPlace::Unsupported, stream, |[values, indices], [x]| {
            let input = SortInput::new(x, row_count, len, order);
            // SAFETY: the arrays are disjoint and contiguous, with `row_count` rows of `len`.
            unsafe { cuda::sort::sort_rows(input, SortOutput { values, indices, len }, cuda) }
        })
    };
    if axis + 1 == x.ndim() {
        return sort_rows([sorted, indices], x);
    }
    let axes: Dims<_> = (0..x.ndim()).filter(|&other| other != axis).chain([axis]).collect();
    sort_rows(
        [&sorted.permute_axes(&axes)?, &indices.permute_axes(&axes)?],
        &x.permute_axes(&axes)?,
    )
}

/// Writes the indices of the `k` largest values along the last axis, in descending order.
pub fn find_top_k(x: &View, indices: &View, k: usize, stream: Option<Stream>) -> Result<()> {
    let (_, len) = split_last_axis(x);
    let input = validate_top_k(x, indices, k, len)?;
    let cuda = CudaStream::from_stream(stream)?;
    with_contiguous([indices], [x], InPlace::Unsupported, stream, |[indices], [values]| {
        // SAFETY: the arrays are disjoint and contiguous, and their shapes were checked.
        unsafe { launch_top_k(SortInput { values, ..input }, indices, k, cuda) }
    })
}

/// [`find_top_k`] within group `groups[row]` of the `group_count` equal ranges of each row. The
/// indices refer to the whole row.
pub fn find_top_k_in_groups(
    x: &View,
    groups: &View,
    indices: &View,
    k: usize,
    group_count: usize,
    stream: Option<Stream>,
) -> Result<()> {
    let (leading_shape, len) = split_last_axis(x);
    ensure!(
        (1..=len).contains(&group_count) && len.is_multiple_of(group_count),
        "`group_count` is {group_count}; expected a divisor of {len}, the row length of `x`"
    );
    ensure_shape(groups, leading_shape)?;
    let input = validate_top_k(x, indices, k, len / group_count)?;
    let cuda = CudaStream::from_stream(stream)?;
    let bad_index_flag = cuda.get_bad_index_flag()?;
    let find = |[indices]: [usize; 1], [values, groups]: [usize; 2]| {
        let input = SortInput { values, groups, bad_index_flag, ..input };
        // SAFETY: the arrays are disjoint and contiguous, and their shapes were checked.
        unsafe { launch_top_k(input, indices, k, cuda) }
    };
    with_contiguous([indices], [x, groups], InPlace::Unsupported, stream, find)
}

/// Returns the input, without addresses, that selects among `candidate_count` values of each row.
fn validate_top_k(x: &View, indices: &View, k: usize, candidate_count: usize) -> Result<SortInput> {
    let (leading_shape, len) = split_last_axis(x);
    ensure_axis_len(len)?;
    ensure!(
        k <= candidate_count,
        "`k` is {k}; expected at most {candidate_count}, the number of candidates in a row"
    );
    let shape: Dims<usize> = leading_shape.iter().copied().chain([k]).collect();
    ensure_shape(indices, &shape)?;
    let input = SortInput::new(0, leading_shape.iter().product(), len, KeyOrder::for_floats(true));
    Ok(SortInput { len: candidate_count as u32, ..input })
}

/// # Safety
/// `input` describes device arrays, and `indices` is a disjoint one with `k` elements for each row.
unsafe fn launch_top_k(input: SortInput, indices: usize, k: usize, cuda: CudaStream) -> Result<()> {
    if input.row_count * k == 0 {
        return Ok(());
    }
    // SAFETY: the arrays are not empty, and the caller guarantees the rest.
    unsafe { cuda::top_k::find_top_k(input, SortOutput { values: 0, indices, len: k }, cuda) }
}

fn ensure_axis_len(len: usize) -> Result<()> {
    ensure!(
        len <= MAX_AXIS_LEN,
        "the sorted axis of `x` has length {len}; float32 indices allow at most {MAX_AXIS_LEN}"
    );
    Ok(())
}
