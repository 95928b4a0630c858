//! Classification losses, with a row of `x` for each sample and a column for each class.
//!
//! Dense labels have the shape of `x`. Sparse labels are float32 class indices, one for each row.

use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::DType;

use crate::cuda::CudaStream;
use crate::cuda::elementwise_ops::ZERO;
use crate::cuda::label::{IgnoredLabels, LabelPolicy};
use crate::cuda::reduce::{InputAxis, ReductionParams};
use crate::cuda::reductions::NEGATIVE_LOG_LIKELIHOOD;
use crate::cuda::rowwise::{self, RowwiseKernel, RowwiseLaunch};
use crate::tensor::operands::{InPlace, with_contiguous};
use crate::tensor::shape::{ensure_shape, ensure_shapes, split_last_axis};
use crate::tensor::{View, fill_f32};

/// What the rows of `x` hold.
#[derive(Clone, Copy, PartialEq)]
pub enum Predictions {
    /// The loss applies softmax to them.
    Logits,
    Probabilities,
}

pub fn run_dense_forward(
    predictions: Predictions,
    inputs @ [x, labels]: [&View; 2],
    loss: &View,
    stream: Option<Stream>,
) -> Result<()> {
    ensure_shape(labels, x.shape())?;
    ensure_shape(loss, split_last_axis(x).0)?;
    let kernel = match predictions {
        Predictions::Logits => &rowwise::SOFTMAX_CROSS_ENTROPY,
        Predictions::Probabilities => &rowwise::CROSS_ENTROPY,
    };
    // SAFETY: `x` and `labels` have one shape, and `loss` has an element for each row.
    unsafe { kernel.run(loss, inputs, stream) }
}

/// For logits, this is `(softmax(x) - labels) * dloss`: the gradient if each row of labels sums to
/// 1.
pub fn run_dense_backward(
    predictions: Predictions,
    inputs @ [x, labels, dloss]: [&View; 3],
    dx: &View,
    stream: Option<Stream>,
) -> Result<()> {
    ensure_shapes([labels, dx], x.shape())?;
    ensure_shape(dloss, split_last_axis(x).0)?;
    let kernel = match predictions {
        Predictions::Logits => &rowwise::SOFTMAX_CROSS_ENTROPY_GRADIENT,
        Predictions::Probabilities => &rowwise::CROSS_ENTROPY_GRADIENT,
    };
    // SAFETY: `dloss` has an element for each row, and the other arrays have one shape.
    unsafe { kernel.run(dx, inputs, stream) }
}

/// The loss is 0 for `ignored_label`, and with probabilities also for any negative label.
pub fn run_sparse_forward(
    predictions: Predictions,
    inputs @ [x, labels]: [&View; 2],
    ignored_label: i32,
    loss: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let (leading_shape, class_count) = split_last_axis(x);
    ensure_shapes([labels, loss], leading_shape)?;
    let (kernel, width) = match predictions {
        Predictions::Logits => (&rowwise::SPARSE_SOFTMAX_CROSS_ENTROPY, class_count),
        Predictions::Probabilities => (&rowwise::SPARSE_CROSS_ENTROPY, 1),
    };
    let ignored = predictions.get_ignored_labels(ignored_label);
    let launch = SparseLaunch { width, ..SparseLaunch::new(x, ignored) };
    // SAFETY: `labels` and `loss` have an element for each row of `x`.
    unsafe { launch.run_kernel(kernel, loss, inputs, stream) }
}

pub fn run_sparse_backward(
    predictions: Predictions,
    inputs @ [x, labels, dloss]: [&View; 3],
    ignored_label: i32,
    dx: &View,
    stream: Option<Stream>,
) -> Result<()> {
    ensure_shapes([labels, dloss], split_last_axis(x).0)?;
    ensure_shape(dx, x.shape())?;
    let launch = SparseLaunch::new(x, predictions.get_ignored_labels(ignored_label));
    let (kernel, launch) = match predictions {
        Predictions::Logits => (&rowwise::SPARSE_SOFTMAX_CROSS_ENTROPY_GRADIENT, launch),
        Predictions::Probabilities => {
            (&rowwise::SPARSE_CROSS_ENTROPY_GRADIENT, launch.for_one_hot_output())
        }
    };
    // SAFETY: `labels` and `dloss` have an element for each row of `x`, and `dx` has its shape.
    unsafe { launch.run_kernel(kernel, dx, inputs, stream) }
}

/// The negative log-likelihood: `loss` receives the mean of `-x[r, labels[r]]` over the rows `r`.
pub fn run_nll_forward(
    inputs @ [x, labels]: [&View; 2],
    loss: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let cuda = CudaStream::from_stream(stream)?;
    let ((leading_shape, class_count), row_count) = (split_last_axis(x), labels.element_count());
    ensure_shape(labels, leading_shape)?;
    ensure_shape(loss, &[])?;
    if row_count == 0 {
        return fill_f32(loss, NEGATIVE_LOG_LIKELIHOOD.empty_result, stream);
    }
    let label_policy = LabelPolicy::new(class_count, IgnoredLabels::default(), cuda)?;
    with_contiguous([loss], inputs, InPlace::Unsupported, stream, |[loss], [x, labels]| {
        let constant = row_count as f32;
        let params = ReductionParams { table: x, label_policy, constant, ..Default::default() };
        let axes = [InputAxis { len: row_count, is_reduced: true }];
        // SAFETY: there are `row_count` labels and one loss, and `x` has a row for each label.
        unsafe { NEGATIVE_LOG_LIKELIHOOD.launch(loss, labels, &axes, params, cuda) }
    })
}

pub fn run_nll_backward(
    inputs @ [labels, dloss]: [&View; 2],
    dx: &View,
    stream: Option<Stream>,
) -> Result<()> {
    ensure_shape(labels, split_last_axis(dx).0)?;
    ensure_shape(dloss, &[])?;
    let launch = SparseLaunch::new(dx, IgnoredLabels::default()).for_one_hot_output();
    // SAFETY: `labels` has an element for each row of `dx`, and `dloss` has one element.
    unsafe { launch.run_kernel(&rowwise::NEGATIVE_LOG_LIKELIHOOD_GRADIENT, dx, inputs, stream) }
}

impl Predictions {
    fn get_ignored_labels(self, ignored_label: i32) -> IgnoredLabels {
        IgnoredLabels { label: Some(ignored_label), includes_negative: self == Self::Probabilities }
    }
}

/// The parameters of a row-wise kernel with sparse labels.
struct SparseLaunch {
    row_count: usize,
    class_count: usize,
    /// How many columns of each row the kernel iterates over.
    width: usize,
    ignored: IgnoredLabels,
    clears_output: bool,
}

impl SparseLaunch {
    fn new(x: &View, ignored: IgnoredLabels) -> Self {
        let (leading_shape, class_count) = split_last_axis(x);
        Self {
            row_count: leading_shape.iter().product(),
            class_count,
            width: class_count,
            ignored,
            clears_output: false,
        }
    }

    /// For a kernel that writes only the label's column of each row.
    fn for_one_hot_output(self) -> Self {
        Self { width: 1, clears_output: true, ..self }
    }

    /// # Safety
    /// The arrays have the sizes that `kernel` accesses for `row_count` rows of `class_count`.
    unsafe fn run_kernel<const I: usize>(
        &self,
        kernel: &RowwiseKernel,
        output: &View,
        inputs: [&View; I],
        stream: Option<Stream>,
    ) -> Result<()> {
        let cuda = CudaStream::from_stream(stream)?;
        let label_policy = LabelPolicy::new(self.class_count, self.ignored, cuda)?;
        with_contiguous([output], inputs, InPlace::Unsupported, stream, |outputs, inputs| {
            if self.clears_output {
                let (location, shape) = (output.location(), [output.element_count() as i64]);
                // SAFETY: `outputs[0]` is a contiguous array with the elements of `output`.
                let elements =
                    unsafe { View::from_raw_parts(location, outputs[0], DType::F32, &shape, None) };
                ZERO.apply([&elements?], [], [], stream)?;
            }
            let launch = RowwiseLaunch::new(&outputs, &inputs, [self.row_count, self.width], 0.0);
            // SAFETY: the arrays are contiguous and disjoint, with the sizes that `kernel`
            // accesses. It compares each label with `class_count`.
            unsafe { launch.with_label_policy(label_policy).launch_kernel(kernel, cuda) }
        })
    }
}
