//! Initializers and dropout. Each random number depends only on the seed and its element's index.

use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::DType;

use crate::cpu::random::{
    apply_samples, generate_normal_block, generate_normal_tail_block,
    generate_truncated_normal_block, generate_uniform_block,
};
use crate::cpu::with_slices;
use crate::cuda::CudaStream;
use crate::cuda::random_ops::{
    APPLY_MASK, DROPOUT, DROPOUT_GRADIENT, DROPOUT_MASK, GUMBEL, NORMAL, REVERSED_TRUNCATED_NORMAL,
    SMALL_UNIFORM_INTEGER, TRUNCATED_NORMAL, UNIFORM, UNIFORM_INTEGER,
};
use crate::seed::Seed;
use crate::tensor::shape::{ensure_shape, get_fixed_shape};
use crate::tensor::{Temporary, View};

#[derive(Clone, Copy)]
pub enum Distribution {
    /// The parameters are the lower and the upper bound.
    Uniform,
    /// The parameters are the mean and the standard deviation.
    Normal,
    /// As `Normal`, within two standard deviations of the mean.
    TruncatedNormal,
    /// As `Normal`, at least two standard deviations from the mean.
    ReversedTruncatedNormal,
}

impl Distribution {
    /// Writes float32 values to an array of any 4-byte dtype: Hetu initializes a table that it has
    /// declared as integers, and then quantizes it.
    pub fn fill_array(
        self,
        array: &View,
        parameters @ [a, b]: [f32; 2],
        seed: Seed,
        stream: Option<Stream>,
    ) -> Result<()> {
        let dtype = array.dtype();
        ensure!(dtype.size() == 4, "`array` has dtype {dtype}; expected a 4-byte dtype");
        let array = &array.clone().reinterpret_as(DType::F32);
        let Some(cuda) = CudaStream::from_stream_or_synchronize(stream)? else {
            return with_slices([array], [], |[values], []| match self {
                Self::Uniform => apply_samples(
                    values,
                    |block_index| generate_uniform_block(seed, block_index, 0),
                    |y, sample| *y = a + (b - a) * sample,
                ),
                Self::Normal => apply_samples(
                    values,
                    |block_index| generate_normal_block(seed, block_index, 0),
                    |y, sample| *y = a + b * sample,
                ),
                Self::TruncatedNormal => apply_samples(
                    values,
                    |block_index| generate_truncated_normal_block(seed, block_index),
                    |y, sample| *y = a + b * sample,
                ),
                Self::ReversedTruncatedNormal => apply_samples(
                    values,
                    |block_index| generate_normal_tail_block(seed, block_index),
                    |y, sample| *y = a + b * sample,
                ),
            });
        };
        let op = match self {
            Self::Uniform => UNIFORM,
            Self::Normal => NORMAL,
            Self::TruncatedNormal => TRUNCATED_NORMAL,
            Self::ReversedTruncatedNormal => REVERSED_TRUNCATED_NORMAL,
        };
        op.with_seed(seed).apply([array], [], parameters, Some(cuda.stream))
    }
}

/// Samples the standard Gumbel distribution.
pub fn fill_gumbel(array: &View, seed: Seed, stream: Option<Stream>) -> Result<()> {
    GUMBEL.with_seed(seed).apply([array], [], [], stream)
}

/// Fills an int32 array with uniform samples of `low..high`.
pub fn fill_integers(
    array: &View,
    [low, high]: [i32; 2],
    seed: Seed,
    stream: Option<Stream>,
) -> Result<()> {
    ensure!(low < high, "`low` is {low} and `high` is {high}; `low` must be less than `high`");
    let range = high.abs_diff(low);
    let op = if range <= 1 << 24 { SMALL_UNIFORM_INTEGER } else { UNIFORM_INTEGER };
    op.with_integers([low.into(), range.into()]).with_seed(seed).apply([array], [], [], stream)
}

/// Zeroes each element with `drop_probability`, and scales the others to preserve the mean. With
/// the same seed, it is its own gradient.
pub fn apply_dropout(
    x: &View,
    drop_probability: f32,
    y: &View,
    seed: Seed,
    stream: Option<Stream>,
) -> Result<()> {
    let scale = get_dropout_scale(drop_probability)?;
    if CudaStream::from_stream_or_synchronize(stream)?.is_some() {
        return DROPOUT.with_seed(seed).apply([y], [x], [drop_probability, scale], stream);
    }
    ensure_shape(y, x.shape())?;
    with_slices([y], [x], |[y], [x]| {
        y.copy_from_slice(x);
        apply_samples(
            y,
            |block_index| generate_uniform_block(seed, block_index, 0),
            |y, sample| *y = if sample > drop_probability { scale * *y } else { 0.0 },
        );
    })
}

/// The gradient of [`apply_dropout`], which takes the zeros of its output `y` as the mask.
pub fn compute_dropout_gradient(
    [y, dy]: [&View; 2],
    drop_probability: f32,
    dx: &View,
    stream: Option<Stream>,
) -> Result<()> {
    DROPOUT_GRADIENT.apply([dx], [y, dy], [get_dropout_scale(drop_probability)?], stream)
}

/// [`apply_dropout`] for whole channels of each image in an NCHW batch.
pub fn apply_channel_dropout(
    x: &View,
    drop_probability: f32,
    y: &View,
    seed: Seed,
    stream: Option<Stream>,
) -> Result<()> {
    let cuda = CudaStream::from_stream(stream)?;
    let [batch_size, channel_count, _, _] = get_fixed_shape(x)?;
    let mask = Temporary::new(DType::F32, &[batch_size, channel_count, 1, 1], cuda.stream)?;
    let constants = [drop_probability, get_dropout_scale(drop_probability)?];
    DROPOUT_MASK.with_seed(seed).apply([mask.view()], [], constants, stream)?;
    APPLY_MASK.apply([y], [x, &mask.view().broadcast_to(x.shape())?], [], stream)
}

fn get_dropout_scale(drop_probability: f32) -> Result<f32> {
    ensure!(
        (0.0..=1.0).contains(&drop_probability),
        "the drop probability is {drop_probability}, which is not between 0 and 1"
    );
    Ok(1.0 / (1.0 - drop_probability))
}
