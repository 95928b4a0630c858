//! Classification losses over the last axis.

use hetu_ops::loss;
use hetu_ops::loss::Predictions::{Logits, Probabilities};

use crate::hetu::exports::Export;
use crate::hetu::parameters::*;

pub const EXPORTS: &[Export] = exports! {
    Exit,
    DLGpuSoftmaxCrossEntropy = |logits: Input, labels: Input, loss: Output, stream: Stream| {
        loss::run_dense_forward(Logits, [logits, labels], loss, stream)
    },
    CuDNN_DLGpuSoftmaxEntropy = |logits: Input, labels: Input, loss: Output, stream: Stream| {
        loss::run_dense_forward(Logits, [logits, labels], loss, stream)
    },
    DLGpuSoftmaxCrossEntropy_Gradient = |
        logits: Input, labels: Input, dloss: Input, dlogits: Output, stream: Stream
    | {
        loss::run_dense_backward(Logits, [logits, labels, dloss], dlogits, stream)
    },
    CuDNN_DLGpuSoftmaxEntropyGradient = |
        dloss: Input, logits: Input, labels: Input, dlogits: Output, stream: Stream
    | {
        loss::run_dense_backward(Logits, [logits, labels, dloss], dlogits, stream)
    },
    /// `labels` holds a float32 class index for each row. The loss is 0 for `ignored_label`.
    DLGpuSoftmaxCrossEntropySparse = |
        logits: Input, labels: Input, ignored_label: i32, loss: Output, stream: Stream
    | {
        loss::run_sparse_forward(Logits, [logits, labels], ignored_label, loss, stream)
    },
    DLGpuSoftmaxCrossEntropySparse_Gradient = |
        logits: Input, labels: Input, dloss: Input, ignored_label: i32, dlogits: Output,
        stream: Stream
    | {
        loss::run_sparse_backward(Logits, [logits, labels, dloss], ignored_label, dlogits, stream)
    },
    /// The sum of `-labels * log(p)` over each row of the probabilities `p`.
    DLGpuCrossEntropy = |p: Input, labels: Input, loss: Output, stream: Stream| {
        loss::run_dense_forward(Probabilities, [p, labels], loss, stream)
    },
    DLGpuCrossEntropyGradient = |
        dloss: Input, p: Input, labels: Input, dp: Output, stream: Stream
    | {
        loss::run_dense_backward(Probabilities, [p, labels, dloss], dp, stream)
    },
    /// `loss[r] = -log(p[r, labels[r]])` for float32 `labels`. The loss is 0 for `ignored_label`
    /// and for a negative label.
    DLGpuCrossEntropySparse = |
        p: Input, labels: Input, ignored_label: i32, loss: Output, stream: Stream
    | {
        loss::run_sparse_forward(Probabilities, [p, labels], ignored_label, loss, stream)
    },
    DLGpuCrossEntropySparseGradient = |
        dloss: Input, p: Input, labels: Input, ignored_label: i32, dp: Output, stream: Stream
    | {
        loss::run_sparse_backward(Probabilities, [p, labels, dloss], ignored_label, dp, stream)
    },
    /// `loss` has one element: the mean of `-x[r, labels[r]]` over the rows, for float32 `labels`.
    DLGpuNllLoss = |x: Input, labels: Input, loss: Output, stream: Stream| {
        loss::run_nll_forward([x, labels], loss, stream)
    },
    /// Writes all of `dx`.
    DLGpuNllLossGrad = |dloss: Input, labels: Input, dx: Output, stream: Stream| {
        loss::run_nll_backward([labels, dloss], dx, stream)
    },
};
