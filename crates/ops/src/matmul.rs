//! Matrix products, single or batched.

use hetu_core::Result;
use hetu_core::device::Stream;

use crate::cuda::CudaStream;
use crate::elementwise::MULTIPLY_BY_CONSTANT;
use crate::params::MatmulParams;
use crate::tensor::operands::{InPlace, with_contiguous};
use crate::tensor::{Contiguous, View, fill_f32};
use crate::vendor::cublas;

/// `c = a b` over the last two axes. `is_transposed` selects which inputs are transposed first.
pub fn multiply_matrices(
    [a, b]: [&View; 2],
    is_transposed: [bool; 2],
    c: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let cuda = CudaStream::from_stream(stream)?;
    run_product(&create_params([a, b], is_transposed, c)?, [a, b], c, cuda)
}

/// `c = alpha * a b + beta * addend`, where `addend` is broadcast by NumPy's rule. If `beta` is 0,
/// `addend` is not read.
pub fn multiply_and_add(
    [a, b, addend]: [&View; 3],
    is_transposed: [bool; 2],
    [alpha, beta]: [f32; 2],
    c: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let cuda = CudaStream::from_stream(stream)?;
    let params = MatmulParams {
        alpha,
        accumulates: beta != 0.0,
        ..create_params([a, b], is_transposed, c)?
    };
    let addend = addend.broadcast_to(c.shape())?;
    let a = Contiguous::for_input(a, stream, a.overlaps(c))?;
    let b = Contiguous::for_input(b, stream, b.overlaps(c))?;
    if params.accumulates {
        MULTIPLY_BY_CONSTANT.apply([c], [&addend], [beta], stream)?;
    }
    run_product(&params, [&a.to_view(), &b.to_view()], c, cuda)
}

/// Validates the shapes, and returns the parameters of `c = a b`.
fn create_params([a, b]: [&View; 2], is_transposed: [bool; 2], c: &View) -> Result<MatmulParams> {
    let (batch_shape, [row_count, inner_len]) = split_batch_shape(a, is_transposed[0])?;
    let (b_batch_shape, [b_row_count, column_count]) = split_batch_shape(b, is_transposed[1])?;
    ensure!(
        (batch_shape, inner_len) == (b_batch_shape, b_row_count)
            && split_batch_shape(c, false)? == (batch_shape, [row_count, column_count]),
        "shapes {:?} and {:?} (transposed: {is_transposed:?}) do not multiply to shape {:?}",
        a.shape(),
        b.shape(),
        c.shape()
    );
    let batch_size = batch_shape.iter().product();
    Ok(MatmulParams {
        batch_size,
        row_count,
        column_count,
        inner_len,
        is_transposed,
        alpha: 1.0,
        accumulates: false,
    })
}

/// `params` is the result of [`create_params`] for these shapes.
fn run_product(
    params: &MatmulParams,
    inputs: [&View; 2],
    c: &View,
    cuda: CudaStream,
) -> Result<()> {
    let stream = Some(cuda.stream);
    if c.element_count() == 0 || params.inner_len == 0 {
        return if params.accumulates { Ok(()) } else { fill_f32(c, 0.0, stream) };
    }
    with_contiguous([c], inputs, InPlace::Unsupported, stream, |[c], inputs| {
        // SAFETY: the arrays are contiguous with the shapes of `params`; the output is disjoint.
        unsafe { cublas::multiply_matrices(params, inputs, c, cuda) }
    })
}

/// Returns the batch axes, and the shape of each matrix after any transposition.
fn split_batch_shape<'a>(view: &'a View, is_transposed: bool) -> Result<(&'a [usize], [usize; 2])> {
    let Some((batch_shape, &[height, width])) = view.shape().split_last_chunk() else {
        return Err(error!(
            Invalid,
            "an array has shape {:?}; expected 2 or more axes",
            view.shape()
        ));
    };
    Ok((batch_shape, if is_transposed { [width, height] } else { [height, width] }))
}
