//! Reductions to an index: that of a maximum, or of the nearest codeword.

use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::DType;

use super::axes::get_input_axes;
use super::value::{ReduceOp, reduce_axes};
use crate::cuda::divisor::Divisor;
use crate::cuda::nearest::{self, NearestArgs};
use crate::cuda::reduce::{InputAxis, ReductionParams};
use crate::cuda::{CudaStream, reductions};
use crate::tensor::operands::{InPlace, ensure_disjoint, with_contiguous_typed};
use crate::tensor::shape::{ensure_shape, get_table_shape, normalize_axis};
use crate::tensor::{Contiguous, Dims, View};

/// `indices` is int32 or float32. It receives the first maximum, where NaN is the greatest value.
pub fn find_max_indices(x: &View, axis: i32, indices: &View, stream: Option<Stream>) -> Result<()> {
    let cuda = CudaStream::from_stream(stream)?;
    let reduction = match indices.dtype() {
        DType::F32 => &reductions::ARG_MAX_F32,
        _ => &reductions::ARG_MAX_I32,
    };
    let Some(axes) = get_search_axes(x, axis, indices)? else { return Ok(()) };
    let (outputs, inputs) = ([(indices, reduction.output_dtype)], [(x, DType::F32)]);
    with_contiguous_typed(outputs, inputs, InPlace::Unsupported, stream, |[indices], [x]| {
        // SAFETY: the arrays are contiguous and disjoint. x is not empty and has the shape `axes`,
        // and `indices` has the kept axes.
        unsafe { reduction.launch(indices, x, &axes, ReductionParams::default(), cuda) }
    })
}

/// [`find_max_indices`], and the maxima themselves.
pub fn find_maxima(
    x: &View,
    axis: i32,
    outputs @ [indices, maxima]: [&View; 2],
    stream: Option<Stream>,
) -> Result<()> {
    ensure_disjoint(&outputs)?;
    let x = Contiguous::for_input(x, stream, x.overlaps(indices))?;
    find_max_indices(&x.to_view(), axis, indices, stream)?;
    reduce_axes(ReduceOp::Max, &x.to_view(), &[axis], maxima, stream)
}

/// [`find_max_indices`] with int32 `indices`, but where `is_full[i]` is 0, it searches only the
/// first `limit` elements along `axis` of `x[i]`.
pub fn find_partial_max_indices(
    [x, is_full]: [&View; 2],
    axis: i32,
    limit: i32,
    indices: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let cuda = CudaStream::from_stream(stream)?;
    let axis_index = normalize_axis(x, axis)?;
    ensure!(axis_index > 0, "`axis` is {axis}; expected an axis after the first");
    ensure!(limit >= 1, "`limit` is {limit}; expected 1 or more");
    ensure_shape(is_full, &x.shape()[..1])?;
    // This covers an axis of length 1, for which one pack could span several entries of `is_full`.
    if limit as usize >= x.shape()[axis_index] {
        return find_max_indices(x, axis, indices, stream);
    }
    let Some(axes) = get_search_axes(x, axis, indices)? else { return Ok(()) };
    let outputs_per_entry = Divisor::new(indices.element_count() / is_full.element_count());
    let (outputs, inputs) = ([(indices, DType::I32)], [(x, DType::F32), (is_full, DType::I32)]);
    with_contiguous_typed(outputs, inputs, InPlace::Unsupported, stream, |[indices], [x, table]| {
        let params = ReductionParams {
            table,
            outputs_per_entry,
            integer: limit as u32,
            ..Default::default()
        };
        // SAFETY: as in `find_max_indices`, and `table` has an entry for each `outputs_per_entry`.
        unsafe { reductions::PARTIAL_ARG_MAX.launch(indices, x, &axes, params, cuda) }
    })
}

/// Validates the shapes, and returns the axes of `x`, or `None` if `indices` is empty.
fn get_search_axes(x: &View, axis: i32, indices: &View) -> Result<Option<Dims<InputAxis>>> {
    let axes = get_input_axes(x, &[axis], indices)?;
    if indices.element_count() == 0 {
        return Ok(None);
    }
    ensure_index_count(axes[normalize_axis(x, axis)?].len, indices.dtype())?;
    Ok(Some(axes))
}

/// Checks that there is an index to return, and that `dtype` holds each one exactly.
fn ensure_index_count(count: usize, dtype: DType) -> Result<()> {
    let max_count = if dtype == DType::F32 { 1 << f32::MANTISSA_DIGITS } else { 1 << 31 };
    ensure!(
        (1..=max_count).contains(&count),
        "the searched axis has length {count}; expected 1 to {max_count} for {dtype} indices"
    );
    Ok(())
}

/// For each row `r` of `queries`, finds the first row of `codewords` with the least Euclidean
/// distance or inner product. Stores that row in `output[r]`, and its index in `codes[ids[r]]`.
pub fn find_nearest_codewords(
    [queries, codewords, ids]: [&View; 3],
    is_euclidean: bool,
    [output, codes]: [&View; 2],
    stream: Option<Stream>,
) -> Result<()> {
    let cuda = CudaStream::from_stream(stream)?;
    let [codeword_count, width] = get_table_shape(codewords, ids, queries)?;
    ensure_shape(output, queries.shape())?;
    ensure_index_count(codeword_count, DType::F32)?;
    let (query_count, code_count) = (ids.element_count(), codes.element_count());
    let has_int_ids = ids.dtype() == DType::I32;
    let id_dtype = if has_int_ids { DType::I32 } else { DType::F32 };
    let outputs = [(output, DType::F32), (codes, DType::F32)];
    let inputs = [(queries, DType::F32), (codewords, DType::F32), (ids, id_dtype)];
    with_contiguous_typed(outputs, inputs, InPlace::Unsupported, stream, |outputs, inputs| {
        let ([output, codes], [queries, codewords, ids]) = (outputs, inputs);
        let bad_index_flag = cuda.get_bad_index_flag()?;
        let args = NearestArgs {
            output,
            codes,
            queries,
            codewords,
            ids,
            bad_index_flag,
            query_count,
            codeword_count,
            width,
            code_count,
            has_int_ids,
        };
        // SAFETY: the arrays are contiguous with the sizes in `args`, the outputs are disjoint, and
        // there are 1 to 2^24 codewords.
        unsafe { nearest::find_nearest(&args, is_euclidean, cuda) }
    })
}
