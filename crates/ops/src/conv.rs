//! Two-dimensional convolution (cross-correlation) and its two gradients.

use hetu_core::Result;
use hetu_core::device::Stream;

use crate::cpu::{self, with_slices};
use crate::cuda::{self, CudaStream};
use crate::elementwise::ADD;
use crate::params::ConvParams;
pub use crate::params::ConvPass;
use crate::tensor::operands::{InPlace, with_contiguous};
use crate::tensor::shape::{ensure_shape, get_fixed_shape};
use crate::tensor::{Contiguous, View, fill_f32};
use crate::vendor::cudnn;

/// In a gradient pass, `y` and the array that `pass` computes hold gradients. `padding` and
/// `stride` are for the height axis, then for the width axis.
pub fn run_convolution(
    pass: ConvPass,
    [x, filters, y]: [&View; 3],
    padding: [i32; 2],
    stride: [i32; 2],
    stream: Option<Stream>,
) -> Result<()> {
    let shapes = [get_fixed_shape(x)?, get_fixed_shape(filters)?, get_fixed_shape(y)?];
    let params = ConvParams::new(pass, shapes, padding, stride)?;
    let [inputs @ .., output] = pass.order_operands([x, filters, y]);
    if x.element_count() == 0 || y.element_count() == 0 {
        return fill_f32(output, 0.0, stream);
    }
    let Some(cuda) = CudaStream::from_stream_or_synchronize(stream)? else {
        return with_slices([output], inputs, |[output], inputs| {
            cpu::conv::run_convolution(&params, inputs, output)
        });
    };
    with_contiguous([output], inputs, InPlace::Unsupported, stream, |[output], inputs| {
        let run_backend = match cuda::conv::is_supported(&params, &[inputs[0], inputs[1], output]) {
            true => cuda::conv::run_convolution,
            false => cudnn::conv::run_convolution,
        };
        // SAFETY: the arrays are contiguous with the shapes of `params`; the output is disjoint.
        unsafe { run_backend(&params, inputs, output, cuda) }
    })
}

/// The forward pass, which also adds `bias[c]` to each channel `c` of `y`.
pub fn run_convolution_with_bias(
    [x, filters, bias, y]: [&View; 4],
    padding: [i32; 2],
    stride: [i32; 2],
    stream: Option<Stream>,
) -> Result<()> {
    let [_, channel_count, _, _] = get_fixed_shape(y)?;
    ensure_shape(bias, &[channel_count])?;
    let bias = Contiguous::for_input(bias, stream, bias.overlaps(y))?;
    run_convolution(ConvPass::Forward, [x, filters, y], padding, stride, stream)?;
    let bias_column = bias.to_view().slice_as_matrix(0, [channel_count, 1])?;
    ADD.apply([y], [y, &bias_column.broadcast_axes(y.shape(), &[0, 3])?], [], stream)
}
