//! AdaGrad.

use hetu_core::Result;
use hetu_core::device::Stream;

use super::gradient::Gradient;
use crate::cpu::optimizer as cpu;
use crate::cuda::CudaStream;
use crate::cuda::optimizer::{ADAGRAD, ADAGRAD_ON_SLICES};
use crate::tensor::View;

/// `arrays` is the parameters and the sums of squared gradients.
pub fn apply_adagrad(
    arrays: [&View; 2],
    gradient: Gradient,
    learning_rate: f32,
    epsilon: f32,
    stream: Option<Stream>,
) -> Result<()> {
    let constants = [learning_rate, epsilon];
    match CudaStream::from_stream_or_synchronize(stream)? {
        None => gradient.apply_on_cpu(cpu::apply_adagrad, arrays, constants),
        Some(cuda) if gradient.is_slices() => {
            gradient.apply_on_gpu(ADAGRAD_ON_SLICES, arrays, &[], constants, cuda)
        }
        Some(cuda) => gradient.apply_on_gpu(ADAGRAD, arrays, &[], constants, cuda),
    }
}
