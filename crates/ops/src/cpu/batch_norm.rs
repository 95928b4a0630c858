//! Batch normalization on the CPU. Sums accumulate in float64.

use crate::params::BatchNormParams;

/// What training saves beside the batch's mean.
#[derive(Clone, Copy)]
pub enum Spread {
    Variance,
    InverseStddev,
}

/// `outputs` are y, the running mean and variance, and optionally the saved mean and `spread`.
pub fn run_training(
    params: &BatchNormParams,
    [x, scale, bias]: [&[f32]; 3],
    outputs: &mut [&mut [f32]],
    momentum: f32,
    spread: Spread,
) {
    let ([y, running_mean, running_variance], saved) =
        outputs.split_first_chunk_mut().expect("training has 3 or 5 outputs");
    for (c, channel) in iter_channels(params).enumerate() {
        let (mean, variance) = channel.compute_mean_and_variance(x);
        let factor = scale[c] * get_inverse_stddev(params, variance);
        channel.normalize_values(x, mean, factor, bias[c], y);
        let count = channel.element_count();
        let unbiased_variance = variance * (count / (count - 1.0)) as f32;
        running_mean[c] = (1.0 - momentum) * running_mean[c] + momentum * mean;
        running_variance[c] = (1.0 - momentum) * running_variance[c] + momentum * unbiased_variance;
        if let [saved_mean, saved_spread] = saved {
            saved_mean[c] = mean;
            saved_spread[c] = match spread {
                Spread::Variance => variance,
                Spread::InverseStddev => get_inverse_stddev(params, variance),
            };
        }
    }
}

pub fn run_inference(
    params: &BatchNormParams,
    [x, scale, bias, mean, variance]: [&[f32]; 5],
    y: &mut [f32],
) {
    for (c, channel) in iter_channels(params).enumerate() {
        let factor = scale[c] * get_inverse_stddev(params, variance[c]);
        channel.normalize_values(x, mean[c], factor, bias[c], y);
    }
}

pub fn run_backward(
    params: &BatchNormParams,
    [dy, x, scale]: [&[f32]; 3],
    [dx, dscale, dbias]: [&mut [f32]; 3],
) {
    for (c, channel) in iter_channels(params).enumerate() {
        let (mean, variance) = channel.compute_mean_and_variance(x);
        let inverse_stddev = get_inverse_stddev(params, variance);
        let x_hat = |i: usize| (x[i] - mean) * inverse_stddev;
        let mean_gradient = channel.compute_mean(|i| dy[i]);
        let mean_product = channel.compute_mean(|i| dy[i] * x_hat(i));
        dbias[c] = mean_gradient * channel.element_count() as f32;
        dscale[c] = mean_product * channel.element_count() as f32;
        channel.iter_indices().for_each(|i| {
            dx[i] = (dy[i] - mean_gradient - x_hat(i) * mean_product) * inverse_stddev * scale[c];
        });
    }
}

fn get_inverse_stddev(params: &BatchNormParams, variance: f32) -> f32 {
    1.0 / (variance + params.epsilon).sqrt()
}

fn iter_channels(params: &BatchNormParams) -> impl Iterator<Item = Channel> {
    let [batch_size, channel_count, height, width] = params.shape;
    let plane_len = height * width;
    (0..channel_count).map(move |index| Channel { index, batch_size, channel_count, plane_len })
}

/// The elements of one channel in every image.
#[derive(Clone, Copy)]
struct Channel {
    index: usize,
    batch_size: usize,
    channel_count: usize,
    plane_len: usize,
}

impl Channel {
    fn iter_indices(self) -> impl Iterator<Item = usize> {
        (0..self.batch_size).flat_map(move |image_index| {
            let start = (image_index * self.channel_count + self.index) * self.plane_len;
            start..start + self.plane_len
        })
    }

    fn element_count(self) -> f64 {
        (self.batch_size * self.plane_len) as f64
    }

    fn compute_mean(self, get_term: impl Fn(usize) -> f32) -> f32 {
        let sum: f64 = self.iter_indices().map(|i| f64::from(get_term(i))).sum();
        (sum / self.element_count()) as f32
    }

    fn compute_mean_and_variance(self, x: &[f32]) -> (f32, f32) {
        let mean = self.compute_mean(|i| x[i]);
        (mean, self.compute_mean(|i| (x[i] - mean).powi(2)))
    }

    fn normalize_values(self, x: &[f32], mean: f32, factor: f32, bias: f32, y: &mut [f32]) {
        self.iter_indices().for_each(|i| y[i] = (x[i] - mean) * factor + bias);
    }
}
