//! Prunes and rescales a table in place.

use hetu_core::Result;
use hetu_core::device::Stream;

use crate::cuda::CudaStream;
use crate::cuda::compression::formulas::{MULTIPLY_IN_PLACE, PRUNE, PRUNE_WITH_MASK};
use crate::tensor::View;

/// Zeroes the elements whose magnitude is below `threshold`. The int32 `mask` is 0 there, and 1
/// elsewhere.
pub fn prune_small_values(
    x: &View,
    mask: Option<&View>,
    threshold: f32,
    stream: Option<Stream>,
) -> Result<()> {
    match mask {
        Some(mask) => PRUNE_WITH_MASK.apply([x, mask], [], [threshold], stream),
        None => PRUNE.apply([x], [], [threshold], stream),
    }
}

/// `x[r] *= factors[groups[r]]`
pub fn scale_by_group(
    x: &View,
    groups: &View,
    factors: &View,
    stream: Option<Stream>,
) -> Result<()> {
    MULTIPLY_IN_PLACE.gather_rows(x, groups, factors, CudaStream::from_stream(stream)?)
}
