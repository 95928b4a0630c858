//! Batch normalization over all axes except axis 1.

use hetu_core::Result;
use hetu_core::device::Stream;

use crate::cpu::batch_norm::Spread;
use crate::cpu::{self, with_slices};
use crate::cuda::{self, CudaStream};
use crate::params::BatchNormParams;
use crate::tensor::operands::{InPlace, with_contiguous};
use crate::tensor::shape::ensure_shapes;
use crate::tensor::{View, fill_f32};

/// Normalizes with the batch's statistics, and updates the running `mean` and unbiased `variance`,
/// where `momentum` is the weight of this batch.
///
/// `saved` receives the batch's mean, and then its biased variance for host arrays or
/// `1 / sqrt(variance + epsilon)` for GPU arrays.
pub fn run_training(
    [x, scale, bias]: [&View; 3],
    outputs @ [y, mean, variance]: [&View; 3],
    saved: Option<[&View; 2]>,
    momentum: f32,
    epsilon: f32,
    stream: Option<Stream>,
) -> Result<()> {
    let (scale, bias) = (&truncate_to_channels(scale, x)?, &truncate_to_channels(bias, x)?);
    let inputs = [x, scale, bias];
    let Some(params) = create_params(x, [y], [scale, bias, mean, variance], epsilon)? else {
        return Ok(());
    };
    ensure!(
        x.element_count() > params.shape[1],
        "`x` with shape {:?} has 1 value for each channel; a variance needs at least 2",
        x.shape()
    );
    let Some(saved @ [saved_mean, saved_spread]) = saved else {
        return dispatch_training(&params, inputs, outputs, momentum, stream);
    };
    ensure_shapes(saved, &params.shape[1..2])?;
    let outputs = [y, mean, variance, saved_mean, saved_spread];
    dispatch_training(&params, inputs, outputs, momentum, stream)
}

/// `outputs` are y, the two running statistics, and optionally the two saved ones.
fn dispatch_training<const O: usize>(
    params: &BatchNormParams,
    inputs: [&View; 3],
    outputs: [&View; O],
    momentum: f32,
    stream: Option<Stream>,
) -> Result<()> {
    let Some(cuda) = CudaStream::from_stream_or_synchronize(stream)? else {
        let spread = if stream.is_some() { Spread::InverseStddev } else { Spread::Variance };
        return with_slices(outputs, inputs, |mut outputs, inputs| {
            cpu::batch_norm::run_training(params, inputs, &mut outputs, momentum, spread)
        });
    };
    with_contiguous(outputs, inputs, InPlace::Unsupported, stream, |outputs, inputs| {
        // SAFETY: the arrays are contiguous with the shapes of `params`; the outputs are disjoint.
        unsafe { cuda::batch_norm::run_training(params, inputs, &outputs, momentum, cuda) }
    })
}

pub fn run_inference(
    [x, scale, bias, mean, variance]: [&View; 5],
    y: &View,
    epsilon: f32,
    stream: Option<Stream>,
) -> Result<()> {
    let (scale, bias) = (&truncate_to_channels(scale, x)?, &truncate_to_channels(bias, x)?);
    let inputs = [x, scale, bias, mean, variance];
    let Some(params) = create_params(x, [y], [scale, bias, mean, variance], epsilon)? else {
        return Ok(());
    };
    let Some(cuda) = CudaStream::from_stream_or_synchronize(stream)? else {
        return with_slices([y], inputs, |[y], inputs| {
            cpu::batch_norm::run_inference(&params, inputs, y)
        });
    };
    with_contiguous([y], inputs, InPlace::Unsupported, stream, |[y], inputs| {
        // SAFETY: the arrays are contiguous with the shapes of `params`; the output is disjoint.
        unsafe { cuda::batch_norm::run_inference(&params, inputs, y, cuda) }
    })
}

/// Recomputes the batch's statistics, because Hetu passes either the running ones or those of the
/// latest forward call, which in a pipeline had another micro-batch.
pub fn run_backward(
    inputs @ [dy, x, scale]: [&View; 3],
    outputs @ [dx, dscale, dbias]: [&View; 3],
    epsilon: f32,
    stream: Option<Stream>,
) -> Result<()> {
    let Some(params) = create_params(x, [dy, dx], [scale, dscale, dbias], epsilon)? else {
        return [dscale, dbias].into_iter().try_for_each(|output| fill_f32(output, 0.0, stream));
    };
    let Some(cuda) = CudaStream::from_stream_or_synchronize(stream)? else {
        return with_slices(outputs, inputs, |outputs, inputs| {
            cpu::batch_norm::run_backward(&params, inputs, outputs)
        });
    };
    with_contiguous(outputs, inputs, InPlace::Unsupported, stream, |outputs, inputs| {
        // SAFETY: the arrays are contiguous with the shapes of `params`; the outputs are disjoint.
        unsafe { cuda::batch_norm::run_backward(&params, inputs, outputs, cuda) }
    })
}

/// Hetu's product-quantized embeddings pass a scale and a bias with more elements than channels.
fn truncate_to_channels<'a>(parameter: &View<'a>, x: &View) -> Result<View<'a>> {
    match (parameter.shape(), x.shape()) {
        (&[len], &[_, channel_count, _]) if len > channel_count => {
            parameter.slice_axis(0, 0, channel_count)
        }
        _ => Ok(parameter.clone()),
    }
}

/// Validates the arguments. Returns `None` if `x` is empty.
fn create_params<const E: usize, const C: usize>(
    x: &View,
    per_element: [&View; E],
    per_channel: [&View; C],
    epsilon: f32,
) -> Result<Option<BatchNormParams>> {
    let shape = match *x.shape() {
        [n, c, h, w] => [n, c, h, w],
        [n, c, ref spatial @ ..] => [n, c, spatial.iter().product(), 1],
        ref shape => {
            return Err(error!(Invalid, "`x` has shape {shape:?}; expected 2 or more axes"));
        }
    };
    ensure_shapes(per_element, x.shape())?;
    ensure_shapes(per_channel, &shape[1..2])?;
    ensure!(epsilon >= 0.0, "`epsilon` is {epsilon}; expected 0 or more");
    Ok((x.element_count() > 0).then_some(BatchNormParams { shape, epsilon }))
}
