//! Validates the axes and the output shape of a reduction.

use hetu_core::Result;

use crate::cuda::reduce::InputAxis;
use crate::tensor::shape::{ensure_shape, normalize_axis};
use crate::tensor::{Dims, View};

/// Returns the axes of `x`, after checking that `y` has those that are not in `reduced_axes`.
pub fn get_input_axes(x: &View, reduced_axes: &[i32], y: &View) -> Result<Dims<InputAxis>> {
    let mut axes: Dims<_> =
        x.shape().iter().map(|&len| InputAxis { len, is_reduced: false }).collect();
    for &axis in reduced_axes {
        axes[normalize_axis(x, axis)?].is_reduced = true;
    }
    let kept_shape: Dims<_> =
        axes.iter().filter(|axis| !axis.is_reduced).map(|axis| axis.len).collect();
    ensure_shape(y, &kept_shape)?;
    Ok(axes)
}
