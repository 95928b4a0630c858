//! Sums, products, extremes, norms and counts over axes.

use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::DType;

use super::axes::get_input_axes;
use crate::cuda::reduce::{Reduction, ReductionParams};
use crate::cuda::reduce_formulas::{IS_MAGNITUDE_BELOW, NORM_GRADIENT};
use crate::cuda::{CudaStream, reductions};
use crate::tensor::operands::{InPlace, with_contiguous};
use crate::tensor::shape::{ensure_shape, normalize_axis};
use crate::tensor::{Dims, View, fill_f32};

#[derive(Clone, Copy)]
pub enum ReduceOp {
    Sum,
    /// The sum times a factor.
    ScaledSum(f32),
    Mean,
    Product,
    Max,
    Min,
    /// The norm of an order of 1 or more.
    Norm(i32),
    /// The number of elements whose magnitude is below a threshold.
    CountBelow(f32),
}

impl ReduceOp {
    fn to_reduction(self, term_count: usize) -> Result<(&'static Reduction, ReductionParams)> {
        let (reduction, constant) = match self {
            Self::Sum => (&reductions::SUM, 1.0),
            Self::ScaledSum(factor) => (&reductions::SUM, factor),
            Self::Mean => (&reductions::MEAN, term_count as f32),
            Self::Product => (&reductions::PRODUCT, 0.0),
            Self::Max => (&reductions::MAX, 0.0),
            Self::Min => (&reductions::MIN, 0.0),
            Self::CountBelow(threshold) => (&reductions::COUNT_BELOW, threshold),
            Self::Norm(1) => (&reductions::NORM_1, 0.0),
            Self::Norm(2) => (&reductions::NORM_2, 0.0),
            Self::Norm(order) => {
                let params = ReductionParams { integer: to_order(order)?, ..Default::default() };
                return Ok((&reductions::NORM_P, params));
            }
        };
        Ok((reduction, ReductionParams::from_constant(constant)))
    }
}

fn to_order(order: i32) -> Result<u32> {
    ensure!(order >= 1, "`order` is {order}; expected 1 or more");
    Ok(order as u32)
}

/// `y` has the axes of `x` that are not in `axes`.
pub fn reduce_axes(
    op: ReduceOp,
    x: &View,
    axes: &[i32],
    y: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let cuda = CudaStream::from_stream(stream)?;
    let axes = get_input_axes(x, axes, y)?;
    let term_count = axes.iter().filter(|axis| axis.is_reduced).map(|axis| axis.len).product();
    let (reduction, params) = op.to_reduction(term_count)?;
    if x.element_count() == 0 {
        return fill_f32(y, reduction.empty_result, stream);
    }
    with_contiguous([y], [x], InPlace::Unsupported, stream, |[y], [x]| {
        // SAFETY: the arrays are contiguous and disjoint. x is not empty and has the shape `axes`,
        // and y has the kept axes. No operator of `ReduceOp` reads a table.
        unsafe { reduction.launch(y, x, &axes, params, cuda) }
    })
}

pub fn compute_sum(x: &View, axes: &[i32], y: &View, stream: Option<Stream>) -> Result<()> {
    reduce_axes(ReduceOp::Sum, x, axes, y, stream)
}

/// Reduces all elements of `x` to the one element of `y`.
pub fn reduce_all(op: ReduceOp, x: &View, y: &View, stream: Option<Stream>) -> Result<()> {
    reduce_axes(op, x, &(0..x.ndim() as i32).collect::<Dims<_>>(), y, stream)
}

/// Writes the result to `y[index]`, and leaves the rest of `y` unchanged.
pub fn reduce_into_row(
    op: ReduceOp,
    x: &View,
    axes: &[i32],
    y: &View,
    index: usize,
    stream: Option<Stream>,
) -> Result<()> {
    reduce_axes(op, x, axes, &y.slice_axis(normalize_axis(y, 0)?, index, 1)?, stream)
}

/// Counts the magnitudes below `threshold` over `axes` of `workspace`, which is not accessed. It
/// has the shape of `x`, or one axis that stands for all of them.
pub fn count_below(
    x: &View,
    workspace: &View,
    threshold: f32,
    axes: &[i32],
    y: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let op = ReduceOp::CountBelow(threshold);
    if workspace.ndim() == 1 && matches!(axes, [0 | -1]) {
        return reduce_all(op, x, y, stream);
    }
    ensure_shape(workspace, x.shape())?;
    reduce_axes(op, x, axes, y, stream)
}

/// Sets `flags` to float32 1 where the magnitude of `x` is below the broadcast `thresholds` and to
/// 0 elsewhere, whichever 4-byte dtype it declares. `y` receives their sum over `axes`.
pub fn flag_and_count_below(
    [x, thresholds]: [&View; 2],
    axes: &[i32],
    [flags, y]: [&View; 2],
    stream: Option<Stream>,
) -> Result<()> {
    ensure!(
        flags.element_size() == 4,
        "`flags` has dtype {}; expected a 4-byte dtype",
        flags.dtype()
    );
    ensure_shape(flags, x.shape())?;
    let flags = flags.clone().reinterpret_as(DType::F32);
    IS_MAGNITUDE_BELOW.apply([&flags], [x, &thresholds.broadcast_to(x.shape())?], [], stream)?;
    compute_sum(&flags, axes, y, stream)
}

/// The gradient of [`ReduceOp::Norm`] over one axis, given its result `norm`.
pub fn run_norm_backward(
    [x, norm, dnorm]: [&View; 3],
    axis: i32,
    order: i32,
    dx: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let (order, reduced_axis) = (to_order(order)?, normalize_axis(x, axis)?);
    // Hetu keeps or drops the reduced axis, so broadcast along every axis of length 1.
    let new_axes: Dims<_> =
        (0..x.ndim()).filter(|&index| index == reduced_axis || x.shape()[index] == 1).collect();
    let [norm, dnorm] = [norm, dnorm].map(|view| {
        get_input_axes(x, &[axis], view)?;
        // `broadcast_axes` drops trailing axes of length 1.
        let mut permutation: Dims<_> = (0..view.ndim()).collect();
        permutation.sort_by_key(|&index| view.shape()[index] == 1);
        view.permute_axes(&permutation)?.broadcast_axes(x.shape(), &new_axes)
    });
    NORM_GRADIENT.with_integers([order.into()]).apply([dx], [x, &norm?, &dnorm?], [], stream)
}
