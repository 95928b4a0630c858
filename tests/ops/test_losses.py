"""Log-softmax, and the cross-entropy and likelihood losses."""

import numpy as np
import pytest
from operator_calls import (
    FixedInput,
    Out,
    check_operator,
    run_operator,
    sample_ids,
    sample_uniform,
)
from test_gradients import assert_matches_differences
from test_invalid_operands import assert_rejected

pytestmark = pytest.mark.gpu

# 30522 is the size of BERT's vocabulary. Rows up to 32768 columns are cached in registers.
SHAPES = [(0, 5), (3, 1), (2, 35, 7), (9, 70), (5, 1028), (3, 30522), (2, 32768), (2, 32771)]
IGNORED_LABEL = 2


def compute_log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def encode_one_hot(labels, class_count, ignored_label=None):
    return (labels[..., None] == np.arange(class_count)) & (labels[..., None] != ignored_label)


def sample_labels(shape, ignored_label):
    """The first row is ignored, and the last has the last class."""
    labels = sample_ids(shape[:-1], shape[-1])
    labels.values.flat[:1] = ignored_label
    labels.values.flat[-1:] = shape[-1] - 1
    return labels


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_log_softmax_and_gradient_match_numpy(shape):
    x, dy = sample_uniform(shape, 90, 110), sample_uniform(shape)
    check_operator("CuDNN_DLGpuLogSoftmax", [x, Out(*shape)], compute_log_softmax, version=6)
    y = FixedInput(compute_log_softmax(x))
    check_operator(
        "CuDNN_DLGpuLogSoftmaxGradient",
        [y, dy, Out(*shape)],
        lambda y, dy: dy - np.exp(y) * dy.sum(-1, keepdims=True),
        1e-5,
        version=6,
    )


def test_softmax_and_gradient_match_numpy_for_a_vocabulary():
    shape = (3, 30522)
    x, dy = sample_uniform(shape, -9, 9), sample_uniform(shape)
    y = run_operator("CuDNN_DLGpuSoftmax", x, Out(*shape))
    np.testing.assert_allclose(y, np.exp(compute_log_softmax(x.astype(float))), rtol=1e-5)
    dx = run_operator("CuDNN_DLGpuSoftmaxGradient", y, dy, Out(*shape))
    dot_product = (y.astype(float) * dy).sum(-1, keepdims=True)
    np.testing.assert_allclose(dx / y, dy - dot_product, atol=1e-5)


@pytest.mark.parametrize("width", [8194, 32772])
def test_many_wide_rows_with_masked_classes_and_ignored_labels(width):
    """There are more rows than multiprocessors, and some threads have only masked classes."""
    x, labels = sample_uniform((300, width), -9, 9), sample_ids(300, 100).values
    x[::2, 100:], x[:, 1], labels[labels == 1], labels[::7] = -np.inf, -np.inf, -1, -1
    log_p, one_hot = compute_log_softmax(x.astype(float)), encode_one_hot(labels, width)
    y = run_operator("CuDNN_DLGpuSoftmax", x, Out(*x.shape))
    np.testing.assert_allclose(y, np.exp(log_p), rtol=3e-6)
    loss = run_operator("DLGpuSoftmaxCrossEntropySparse", x, labels, -1, Out(300))
    np.testing.assert_allclose(loss, -np.where(one_hot, log_p, 0).sum(-1), rtol=2e-6, atol=1e-6)
    arguments = x, labels, np.ones(300, np.float32), -1, Out(*x.shape)
    dx = run_operator("DLGpuSoftmaxCrossEntropySparse_Gradient", *arguments)
    np.testing.assert_allclose(dx, (y - one_hot) * (labels >= 0)[:, None], atol=1e-6)


@pytest.mark.parametrize("shape", SHAPES[:6], ids=str)
def test_cross_entropy_and_gradient_match_numpy(shape):
    p, labels = sample_uniform(shape, 0.1, 1), sample_uniform(shape, 0, 1)
    check_operator(
        "DLGpuCrossEntropy",
        [p, labels, Out(*shape[:-1])],
        lambda p, labels: -(labels * np.log(p)).sum(-1),
        version=3,
    )
    check_operator(
        "DLGpuCrossEntropyGradient",
        [sample_uniform(shape[:-1]), p, labels, Out(*shape)],
        lambda dloss, p, labels: -labels / p * dloss[..., None],
        version=3,
    )


def test_cross_entropy_ignores_a_zero_probability_with_a_zero_label():
    p, dloss = np.float32([[0, 1, 0]]), np.float32([2])
    assert run_operator("DLGpuCrossEntropy", p, p, Out(1)) == 0
    dp = run_operator("DLGpuCrossEntropyGradient", dloss, p, p, Out(1, 3))
    assert dp.tolist() == [[0, -2, 0]]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sparse_softmax_cross_entropy_and_gradient_match_numpy(shape):
    x, labels = sample_uniform(shape, 90, 110), sample_labels(shape, -1)
    one_hot = encode_one_hot(labels.values, shape[-1])
    check_operator(
        "DLGpuSoftmaxCrossEntropySparse",
        [x, labels, -1, Out(*shape[:-1])],
        lambda x, _: -(one_hot * compute_log_softmax(x)).sum(-1),
    )
    check_operator(
        "DLGpuSoftmaxCrossEntropySparse_Gradient",
        [x, labels, sample_uniform(shape[:-1]), -1, Out(*shape)],
        lambda x, labels, dloss: (
            (np.exp(compute_log_softmax(x)) - one_hot) * (dloss * (labels >= 0))[..., None]
        ),
    )


@pytest.mark.parametrize("shape", SHAPES[:6], ids=str)
def test_sparse_cross_entropy_and_gradient_match_numpy(shape):
    p, labels = sample_uniform(shape, 0.1, 1), sample_labels(shape, -7)
    one_hot = encode_one_hot(labels.values, shape[-1], IGNORED_LABEL)
    check_operator(
        "DLGpuCrossEntropySparse",
        [p, labels, IGNORED_LABEL, Out(*shape[:-1])],
        lambda p, _: -(one_hot * np.log(p)).sum(-1),
        version=5,
    )
    check_operator(
        "DLGpuCrossEntropySparseGradient",
        [sample_uniform(shape[:-1]), p, labels, IGNORED_LABEL, Out(*shape)],
        lambda dloss, p, _: one_hot / -p * dloss[..., None],
        version=5,
    )


@pytest.mark.parametrize("shape", [(1, 1), (37, 7), (16, 1024), (70000, 4)], ids=str)
def test_nll_loss_and_gradient_match_numpy(shape):
    labels = sample_ids(shape[:1], shape[1])
    one_hot = encode_one_hot(labels.values, shape[1])
    check_operator(
        "DLGpuNllLoss",
        [sample_uniform(shape, -5, 0), labels, Out(1)],
        lambda x, _: -(one_hot * x).sum(-1).mean(),
        version=5,
    )
    check_operator(
        "DLGpuNllLossGrad",
        [np.float32([3 * shape[0]]), labels, Out(*shape)],
        lambda *_: -3.0 * one_hot,
        version=5,
    )


@pytest.mark.parametrize("label", [3, -2, 1e30, np.nan])
def test_label_out_of_range_contributes_zero_and_is_reported(label):
    x, labels, dloss = sample_uniform((2, 3), 0.1, 1), np.float32([label, 1]), np.float32([1, 1])

    def run_with_bad_label(name, *arguments):
        return run_operator(name, *arguments, expects_index_error=True)

    results = [
        run_with_bad_label("DLGpuSoftmaxCrossEntropySparse", x, labels, -1, Out(2)),
        run_with_bad_label(
            "DLGpuSoftmaxCrossEntropySparse_Gradient", x, labels, dloss, -1, Out(2, 3)
        ),
        run_with_bad_label("DLGpuNllLossGrad", dloss[:1], labels, Out(2, 3)),
    ]
    if label != -2:
        results += [
            run_with_bad_label("DLGpuCrossEntropySparse", x, labels, -1, Out(2)),
            run_with_bad_label("DLGpuCrossEntropySparseGradient", dloss, x, labels, -1, Out(2, 3)),
        ]
    for result in results:
        assert not result[0].any() and result[1].any()
    assert run_with_bad_label("DLGpuNllLoss", x, labels, Out(1)) == -x[1, 1] / 2


def test_loss_gradients_match_differences():
    shape = (3, 5)
    x, dense, dy = (sample_uniform(shape, 0.3, 1) for _ in range(3))
    labels, dloss, dx = np.float32([4, -1, 0]), sample_uniform(3, 1, 2), Out(*shape)

    def run(name, *arguments):
        return run_operator(name, *arguments, version=6)

    assert_matches_differences(
        run("CuDNN_DLGpuLogSoftmaxGradient", run("CuDNN_DLGpuLogSoftmax", x, dx), dy, dx),
        lambda x: run("CuDNN_DLGpuLogSoftmax", x, dx),
        x,
        dy,
    )
    assert_matches_differences(
        run("DLGpuCrossEntropyGradient", dloss, x, dense, dx),
        lambda x: run("DLGpuCrossEntropy", x, dense, Out(3)),
        x,
        dloss,
    )
    assert_matches_differences(
        run("DLGpuCrossEntropySparseGradient", dloss, x, labels, -1, dx),
        lambda x: run("DLGpuCrossEntropySparse", x, labels, -1, Out(3)),
        x,
        dloss,
    )
    assert_matches_differences(
        run("DLGpuSoftmaxCrossEntropySparse_Gradient", x, labels, dloss, -1, dx),
        lambda x: run("DLGpuSoftmaxCrossEntropySparse", x, labels, -1, Out(3)),
        x,
        dloss,
    )
    assert_matches_differences(
        run("DLGpuNllLossGrad", dloss[:1], abs(labels), dx),
        lambda x: run("DLGpuNllLoss", x, abs(labels), Out(1)),
        x,
        dloss[:1],
    )


def test_wrong_label_count_terminates_the_process():
    arguments = "x, sample_uniform(3), -1, Out(2)"
    assert_rejected("DLGpuCrossEntropySparse", arguments, "shape [3] where [2] is expected")
