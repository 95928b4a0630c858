//! Softmax and its logarithm, over the last axis.

use hetu_core::Result;
use hetu_core::device::Stream;

use crate::cuda::rowwise::{LOG_SOFTMAX, LOG_SOFTMAX_GRADIENT, SOFTMAX, SOFTMAX_GRADIENT};
use crate::tensor::View;
use crate::tensor::shape::{ensure_shape, ensure_shapes};

pub fn run_forward(x: &View, y: &View, stream: Option<Stream>) -> Result<()> {
    ensure_shape(y, x.shape())?;
    // SAFETY: `x` and `y` have one shape.
    unsafe { SOFTMAX.run(y, [x], stream) }
}

pub fn run_backward(y: &View, dy: &View, dx: &View, stream: Option<Stream>) -> Result<()> {
    ensure_shapes([dy, dx], y.shape())?;
    // SAFETY: `y`, `dy` and `dx` have one shape.
    unsafe { SOFTMAX_GRADIENT.run(dx, [y, dy], stream) }
}

pub fn run_log_forward(x: &View, y: &View, stream: Option<Stream>) -> Result<()> {
    ensure_shape(y, x.shape())?;
    // SAFETY: `x` and `y` have one shape.
    unsafe { LOG_SOFTMAX.run(y, [x], stream) }
}

pub fn run_log_backward(y: &View, dy: &View, dx: &View, stream: Option<Stream>) -> Result<()> {
    ensure_shapes([dy, dx], y.shape())?;
    // SAFETY: `y`, `dy` and `dx` have one shape.
    unsafe { LOG_SOFTMAX_GRADIENT.run(dx, [y, dy], stream) }
}
