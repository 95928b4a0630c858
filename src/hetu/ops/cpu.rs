//! CPU operators whose NumPy fallback in Hetu is missing or wrong, besides those of each family.

use hetu_ops::elementwise::cpu;
use hetu_ops::pad::Padding;
use hetu_ops::tensor::fill_converted;

use super::read_i32_list;
use crate::hetu::exports::Export;
use crate::hetu::parameters::*;

pub const EXPORTS: &[Export] = exports! {
    Exit,
    /// `value` is converted to the array's dtype.
    cpu_ArraySet[6..] = |array: Output, value: f32| fill_converted(array, value, None),
    /// The arrays have one shape and one dtype.
    DnnlMatrixElementwiseAdd[6..] = |a: Input, b: Input, y: Output| cpu::add_arrays(a, b, y),
    DnnlGelu[2..] = |x: Input, y: Output| cpu::apply_gelu(x, y),
    DnnlGelu_Gradient[2..] = |x: Input, dy: Input, dx: Output| {
        cpu::compute_gelu_gradient(x, dy, dx)
    },
    /// Reduces the last axis.
    DnnlSoftmaxCrossEntropy = |logits: Input, labels: Input, loss: Output| {
        cpu::compute_softmax_cross_entropy(logits, labels, loss)
    },
    /// The parameters are those of `DLGpuPad`, but `fill_value` is a float.
    cpu_Pad = |x: Input, y: Output, widths: *const i32, count: i32, mode: i32, fill_value: f32| {
        // SAFETY: `widths` is null or points to `count` values.
        let widths = unsafe { read_i32_list(widths, count, "widths") }?;
        Padding::new(x, y, widths, mode)?.run_forward_on_cpu(x, fill_value, y)
    },
    cpu_Pad_Gradient = |dy: Input, dx: Output, widths: *const i32, count: i32, mode: i32| {
        // SAFETY: `widths` is null or points to `count` values.
        let widths = unsafe { read_i32_list(widths, count, "widths") }?;
        Padding::new(dx, dy, widths, mode)?.run_backward(dy, dx, None)
    },
};
