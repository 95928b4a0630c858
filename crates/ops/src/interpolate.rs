//! Bicubic resizing of images in NCHW order.

use hetu_core::Result;
use hetu_core::device::Stream;

use crate::cuda::CudaStream;
use crate::cuda::interpolate::{MAX_LEN, resize_planes};
use crate::tensor::shape::get_fixed_shape;
use crate::tensor::{View, fill_f32};

/// With `aligns_corners` the centers of the corner pixels coincide, and otherwise the outer edges.
pub fn run_forward(x: &View, aligns_corners: bool, y: &View, stream: Option<Stream>) -> Result<()> {
    validate_shapes(x, y)?;
    if y.element_count() == 0 {
        return Ok(());
    }
    resize_planes(x, aligns_corners, false, y, CudaStream::from_stream(stream)?)
}

pub fn run_backward(
    dy: &View,
    aligns_corners: bool,
    dx: &View,
    stream: Option<Stream>,
) -> Result<()> {
    validate_shapes(dx, dy)?;
    if dy.element_count() == 0 {
        return fill_f32(dx, 0.0, stream);
    }
    resize_planes(dy, aligns_corners, true, dx, CudaStream::from_stream(stream)?)
}

fn validate_shapes(x: &View, y: &View) -> Result<()> {
    let (x_shape, y_shape) = (get_fixed_shape::<4>(x)?, get_fixed_shape::<4>(y)?);
    ensure!(
        x_shape[..2] == y_shape[..2] && (x.element_count() > 0 || y.element_count() == 0),
        "cannot resize shape {x_shape:?} to {y_shape:?}; expected equal numbers of images and \
         channels, and at least one pixel to read"
    );
    ensure!(
        x_shape[2..].iter().chain(&y_shape[2..]).all(|&len| len <= MAX_LEN),
        "cannot resize shape {x_shape:?} to {y_shape:?}; the maximum height or width is {MAX_LEN}"
    );
    Ok(())
}
