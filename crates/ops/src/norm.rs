//! Layer normalization (over the last axis) and instance normalization (over the last two).

use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::DType;

use crate::cuda::CudaStream;
use crate::cuda::reduce::{ReductionParams, get_column_axes};
use crate::cuda::reductions::SUM;
use crate::cuda::rowwise::{NORMALIZE, NORMALIZE_GRADIENT, RowwiseLaunch};
use crate::tensor::operands::{InPlace, with_contiguous};
use crate::tensor::shape::{ensure_shape, ensure_shapes, get_fixed_shape, split_last_axis};
use crate::tensor::{Temporary, View, fill_f32};

/// `statistics`, if given, receives each row's mean and variance.
pub fn run_layer_forward(
    inputs @ [x, scale, bias]: [&View; 3],
    y: &View,
    statistics: Option<[&View; 2]>,
    epsilon: f32,
    stream: Option<Stream>,
) -> Result<()> {
    let (leading_shape, width) = split_last_axis(x);
    ensure_shapes([scale, bias], &[width])?;
    let matrix_shape = [leading_shape.iter().product(), width];
    match statistics {
        Some([mean, variance]) => {
            ensure_shapes([mean, variance], leading_shape)?;
            normalize_rows([y, mean, variance], inputs, matrix_shape, epsilon, stream)
        }
        None => normalize_rows([y], inputs, matrix_shape, epsilon, stream),
    }
}

pub fn run_instance_forward(
    x: &View,
    outputs @ [_, mean, variance]: [&View; 3],
    epsilon: f32,
    stream: Option<Stream>,
) -> Result<()> {
    normalize_rows(outputs, [x], get_instance_matrix_shape(x, [mean, variance])?, epsilon, stream)
}

/// Returns the shape of `x` as a matrix with one row for each element of the statistics.
fn get_instance_matrix_shape(x: &View, statistics: [&View; 2]) -> Result<[usize; 2]> {
    let [batch_size, channel_count, height, width] = get_fixed_shape(x)?;
    ensure_shapes(statistics, &[batch_size, channel_count])?;
    Ok([batch_size * channel_count, height * width])
}

fn normalize_rows<const O: usize, const I: usize>(
    outputs: [&View; O],
    inputs: [&View; I],
    matrix_shape: [usize; 2],
    epsilon: f32,
    stream: Option<Stream>,
) -> Result<()> {
    let cuda = CudaStream::from_stream(stream)?;
    ensure_shape(outputs[0], inputs[0].shape())?;
    with_contiguous(outputs, inputs, InPlace::Unsupported, stream, |outputs, inputs| {
        let launch = RowwiseLaunch::new(&outputs, &inputs, matrix_shape, epsilon);
        // SAFETY: x and y have `matrix_shape`. Both callers check that the other inputs have one
        // element for each column, and the other outputs one for each row.
        unsafe { launch.launch_kernel(&NORMALIZE, cuda) }
    })
}

pub fn run_layer_backward(
    inputs @ [dy, x, mean, variance, scale]: [&View; 5],
    outputs @ [dx, dscale, dbias]: [&View; 3],
    epsilon: f32,
    stream: Option<Stream>,
) -> Result<()> {
    let cuda = CudaStream::from_stream(stream)?;
    let (leading_shape, width) = split_last_axis(x);
    ensure_shapes([dy, dx], x.shape())?;
    ensure_shapes([mean, variance], leading_shape)?;
    ensure_shapes([scale, dscale, dbias], &[width])?;
    if x.element_count() == 0 {
        return [dscale, dbias].into_iter().try_for_each(|output| fill_f32(output, 0.0, stream));
    }
    let matrix_shape = [x.element_count() / width, width];
    with_contiguous(outputs, inputs, InPlace::Unsupported, stream, |[dx, dscale, dbias], inputs| {
        let mut launch = RowwiseLaunch::new(&[dx], &inputs, matrix_shape, epsilon);
        let group_count = launch.limit_group_count();
        let partial_sums = Temporary::new(DType::F32, &[2, group_count, width], cuda.stream)?;
        let partial_dscale = partial_sums.view().address();
        let partial_dbias = partial_dscale + partial_sums.view().byte_count() / 2;
        launch.set_partial_sums([partial_dscale, partial_dbias]);
        let (axes, params) =
            (get_column_axes([group_count, width]), ReductionParams::from_constant(1.0));
        // SAFETY: dy, x and dx have `matrix_shape`, the statistics one element for each row, and
        // the others one for each column. Each half of `partial_sums` has a row for each group.
        unsafe {
            launch.launch_kernel(&NORMALIZE_GRADIENT, cuda)?;
            SUM.launch(dscale, partial_dscale, &axes, params, cuda)?;
            SUM.launch(dbias, partial_dbias, &axes, params, cuda)
        }
    })
}

pub fn run_instance_backward(
    inputs @ [dy, x, mean, variance]: [&View; 4],
    dx: &View,
    epsilon: f32,
    stream: Option<Stream>,
) -> Result<()> {
    let cuda = CudaStream::from_stream(stream)?;
    let matrix_shape = get_instance_matrix_shape(x, [mean, variance])?;
    ensure_shapes([dy, dx], x.shape())?;
    with_contiguous([dx], inputs, InPlace::Unsupported, stream, |outputs, inputs| {
        let launch = RowwiseLaunch::new(&outputs, &inputs, matrix_shape, epsilon);
        // SAFETY: dy, x and dx have `matrix_shape`, and the statistics one element for each row.
        unsafe { launch.launch_kernel(&NORMALIZE_GRADIENT, cuda) }
    })
}
