//! Elementwise and row-wise formulas on the CPU.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use bytemuck::Pod;
use hetu_core::Result;
use hetu_core::memory::DType;

use super::{with_slices, with_typed_slices};
use crate::tensor::View;
use crate::tensor::shape::{ensure_shape, ensure_shapes, split_last_axis};

// SAFETY: this is the signature of `erfcf` in the C library, and it accepts every value.
unsafe extern "C" {
    safe fn erfcf(x: f32) -> f32;
}

/// `y = a + b` for arrays of one shape and dtype. Integers wrap around.
pub fn add_arrays(a: &View, b: &View, y: &View) -> Result<()> {
    fn apply_binary<T: Pod>([a, b, y]: [&View; 3], add: impl Fn(T, T) -> T) -> Result<()> {
        with_typed_slices([y], [a, b], |[y], [a, b]| {
            y.iter_mut().zip(a.iter().zip(b)).for_each(|(y, (&a, &b))| *y = add(a, b));
        })
    }
    ensure_shapes([a, b], y.shape())?;
    [a, b].iter().try_for_each(|input| input.ensure_dtype(y.dtype()))?;
    match y.dtype() {
        DType::F32 => apply_binary([a, b, y], |a: f32, b| a + b),
        DType::I32 | DType::U32 => apply_binary([a, b, y], u32::wrapping_add),
        DType::I16 | DType::U16 => apply_binary([a, b, y], u16::wrapping_add),
        DType::I8 | DType::U8 => apply_binary([a, b, y], u8::wrapping_add),
        dtype => Err(error!(Invalid, "cannot add arrays of dtype {dtype}")),
    }
}

pub fn apply_gelu(x: &View, y: &View) -> Result<()> {
    ensure_shape(x, y.shape())?;
    with_slices([y], [x], |[y], [x]| {
        y.iter_mut().zip(x).for_each(|(y, &x)| *y = x * compute_normal_cdf(x));
    })
}

pub fn compute_gelu_gradient(x: &View, dy: &View, dx: &View) -> Result<()> {
    const PEAK_DENSITY: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0;
    ensure_shapes([x, dy], dx.shape())?;
    with_slices([dx], [x, dy], |[dx], [x, dy]| {
        for (dx, (&x, dy)) in dx.iter_mut().zip(x.iter().zip(dy)) {
            *dx = dy * (compute_normal_cdf(x) + x * PEAK_DENSITY * (-0.5 * x * x).exp());
        }
    })
}

fn compute_normal_cdf(x: f32) -> f32 {
    0.5 * erfcf(-x * FRAC_1_SQRT_2)
}

/// `loss = -sum(labels * log_softmax(logits))` over the last axis.
pub fn compute_softmax_cross_entropy(logits: &View, labels: &View, loss: &View) -> Result<()> {
    let (leading_shape, width) = split_last_axis(logits);
    ensure_shape(labels, logits.shape())?;
    ensure_shape(loss, leading_shape)?;
    with_slices([loss], [logits, labels], |[loss], inputs| {
        for (row, loss) in loss.iter_mut().enumerate() {
            let [logits, labels] = inputs.map(|values| &values[row * width..][..width]);
            let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let log_sum = logits.iter().map(|x| f64::from((x - max).exp())).sum::<f64>().ln();
            // A class with label 0 contributes nothing, even if its logit is -inf.
            let terms = logits.iter().zip(labels).filter(|&(_, &label)| label != 0.0);
            let terms = terms.map(|(x, &label)| f64::from(label) * (log_sum - f64::from(x - max)));
            *loss = terms.sum::<f64>() as f32;
        }
    })
}
