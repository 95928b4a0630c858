//! Cumulative sums.

use hetu_core::Result;
use hetu_core::device::Stream;

use crate::cuda::{self, CudaStream};
use crate::tensor::View;
use crate::tensor::operands::{InPlace, with_contiguous};
use crate::tensor::shape::{ensure_shape, normalize_axis};

/// `y[i] = x[0] + ... + x[i] + bias` along `axis`.
pub fn compute_cumulative_sum(
    x: &View,
    y: &View,
    bias: f32,
    axis: i32,
    stream: Option<Stream>,
) -> Result<()> {
    ensure_shape(y, x.shape())?;
    let (axis, cuda) = (normalize_axis(x, axis)?, CudaStream::from_stream(stream)?);
    if x.element_count() == 0 {
        return Ok(());
    }
    let (outer, inner) = (&x.shape()[..axis], &x.shape()[axis + 1..]);
    let shape = [outer.iter().product(), x.shape()[axis], inner.iter().product()];
    with_contiguous([y], [x], InPlace::Supported, stream, |[y], [x]| {
        // SAFETY: both are contiguous with the elements of `shape`, and disjoint or the same.
        unsafe { cuda::scan::compute_cumulative_sum(x, y, shape, bias, cuda) }
    })
}
