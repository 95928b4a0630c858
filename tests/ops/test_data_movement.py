import ctypes

import numpy as np
import pytest
from operator_calls import (
    Out,
    check_operator,
    create_table,
    get_stream,
    list_gpu_and_cpu,
    pack_int32,
    pack_int64,
    run_operator,
    sample_uniform,
)

from support import abi

gpu = pytest.mark.gpu


def check_exact(name, arguments, reference):
    check_operator(name, arguments, reference, tolerance=0)


@gpu
@pytest.mark.parametrize(
    ("old_shape", "new_shape"), [((3, 4, 5), (6, 10)), ((0, 2), (4, 0)), ((), (1, 1))]
)
def test_reshape_preserves_values(old_shape, new_shape):
    check_exact("DLGpuReshape", [sample_uniform(old_shape), Out(*new_shape)], lambda x: x)


@gpu
@pytest.mark.parametrize(
    ("shape", "new_axes", "output_shape"),
    [
        ((8,), [0], (5, 8)),
        ((8,), [0], (8, 8)),
        ((8,), [1], (8, 8)),
        ((3, 1), [0], (2, 3, 4)),
        ((3, 3), [1], (3, 3, 3)),
        ((1, 5), [], (7, 5)),
        ((1,), [0, 1], (2, 3, 5)),
        ((3,), [0], (0, 3)),
        ((601,), [0], (601, 601)),
    ],
    ids=str,
)
def test_broadcast_matches_numpy(shape, new_axes, output_shape):
    x, out = sample_uniform(shape), Out(*output_shape)
    lengths = np.expand_dims(x, new_axes).shape

    def compute_expected(x, *_):
        return np.broadcast_to(x.reshape(lengths), output_shape)

    check_exact("DLGpuBroadcastShape", [x, out, pack_int32(*new_axes)], compute_expected)
    check_exact(
        "DLGpuBroadcastShapeSimple",
        [x, out, create_table(0), create_table(*lengths)],
        compute_expected,
    )
    if new_axes == list(range(len(new_axes))):
        check_exact("DLGpuBroadcastShape", [x, out, None], compute_expected)
        check_exact("DLGpuBroadcastTo", [x, out], compute_expected)


@gpu
def test_broadcast_accepts_the_table_of_a_sum_gradient():
    arguments = [sample_uniform((2, 3)), Out(2, 3, 3), create_table(9, 3, 1), create_table(3, 0, 1)]
    check_exact("DLGpuBroadcastShapeSimple", arguments, lambda x, *_: x[..., None].repeat(3, 2))


@gpu
@pytest.mark.parametrize("shape", [(2, 3, 4, 4), (3, 3, 3, 3), (0, 2, 1, 5)], ids=str)
def test_channel_broadcast_matches_numpy(shape):
    arguments = [sample_uniform(shape[1]), Out(*shape)]
    check_exact(
        "DLGpuConv2d_broadcast_to", arguments, lambda x: np.broadcast_to(x[:, None, None], shape)
    )


@gpu
@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((), ()),
        ((0, 3), (1, 0)),
        ((33, 65), (1, 0)),
        ((37, 37), (1, 0)),
        ((6, 6), (0, 1)),
        ((4, 5, 4, 8), (2, 1, 0, 3)),
        ((3, 1, 3, 1, 2), (4, 2, 3, 0, 1)),
        ((2900, 2900), (1, 0)),
    ],
    ids=str,
)
def test_transpose_matches_numpy(shape, order):
    x = sample_uniform(shape)
    out, metadata = Out(*x.transpose(order).shape), create_table(*[0] * 2 * len(shape), *order)
    check_exact("DLGpuTranspose", [x, out, pack_int32(*order)], lambda x: x.transpose(order))
    check_exact("DLGpuTransposeSimple", [x, out, metadata], lambda x, _: x.transpose(order))


@gpu
@pytest.mark.parametrize(
    ("input_shape", "starts", "slice_shape"),
    [
        ((9,), (2,), (5,)),
        ((6, 16), (1, 4), (3, 8)),
        ((5, 3, 4), (2, 0, 0), (3, 3, 4)),
        ((4, 7, 3), (0, 6, 0), (4, 1, 3)),
        ((4, 5), (0, 0), (4, 5)),
        ((4, 5), (4, 1), (0, 2)),
        ((70, 81, 93), (3, 5, 7), (60, 70, 81)),
    ],
    ids=str,
)
def test_slice_and_gradient_match_numpy(input_shape, starts, slice_shape):
    index = tuple(
        slice(start, start + length) for start, length in zip(starts, slice_shape, strict=True)
    )

    def compute_gradient(dy, *_):
        dx = np.zeros(input_shape)
        dx[index] = dy
        return dx

    for suffix, metadata in (
        ("", pack_int64(*starts)),
        ("Simple", create_table(*starts, *input_shape, *slice_shape)),
    ):
        check_exact(
            f"DLGpuSlice{suffix}",
            [sample_uniform(input_shape), Out(*slice_shape), metadata],
            lambda x, *_: x[index],
        )
        check_exact(
            f"DLGpuSliceGradient{suffix}",
            [sample_uniform(slice_shape), Out(*input_shape), metadata],
            compute_gradient,
        )


@gpu
@pytest.mark.parametrize(
    ("name", "input_shape", "output_shape", "tables"),
    [
        ("DLGpuSliceSimple", (4, 5), (2, 2), [(3, 0, 4, 5, 2, 2)]),
        ("DLGpuSliceSimple", (4, 5), (2, 2), [(0, -1, 4, 5, 2, 2)]),
        ("DLGpuSliceGradientSimple", (2, 2), (4, 5), [(0, 4, 2, 2, 4, 5)]),
        ("DLGpuTransposeSimple", (3, 3), (3, 3), [(3, 1, 3, 1, 0, 0)]),
        ("DLGpuTransposeSimple", (3, 3), (3, 3), [(3, 1, 3, 1, 0, 2)]),
        ("DLGpuBroadcastShapeSimple", (3,), (3, 3), [(3, 1), (3, 3)]),
    ],
)
def test_invalid_table_is_reported_and_nothing_is_written(name, input_shape, output_shape, tables):
    out = Out(*output_shape)
    arguments = [sample_uniform(input_shape), out, *(create_table(*entries) for entries in tables)]
    after = run_operator(name, *arguments, expects_index_error=True)
    np.testing.assert_array_equal(after, out.values)


parametrize_concats = pytest.mark.parametrize(
    ("a", "b", "axis"),
    [((2, 3), (5, 3), 0), ((3, 4, 5), (3, 1, 5), 1), ((6, 8), (6, 4), -1), ((2, 0), (2, 3), 1)],
    ids=str,
)


@gpu
@parametrize_concats
def test_concat_matches_numpy(a, b, axis):
    a, b = sample_uniform(a), sample_uniform(b)
    out = Out(*np.concatenate([a, b], axis).shape)
    check_exact("DLGpuConcat", [a, b, out, axis], lambda *parts: np.concatenate(parts, axis))


@parametrize_concats
@pytest.mark.parametrize("input_index", [0, 1])
@pytest.mark.parametrize("name", list_gpu_and_cpu("DLGpuConcat_gradient", "cpu_Concat_Gradient"))
def test_concat_gradient_matches_numpy(name, a, b, axis, input_index):
    dy = np.concatenate([sample_uniform(a), sample_uniform(b)], axis)
    arguments = [dy, Out(*(a, b)[input_index]), axis, input_index]
    check_exact(name, arguments, lambda dy: np.split(dy, [a[axis]], axis)[input_index])


@gpu
@pytest.mark.parametrize(("mode_code", "mode"), [(0, "constant"), (1, "reflect"), (2, "symmetric")])
@pytest.mark.parametrize(
    ("shape", "widths"),
    [
        ((2, 3, 4, 5), [(1, 3), (4, 0)]),
        ((2, 3, 4, 4), [(0, 0), (2, 2), (0, 0), (0, 0)]),
        ((3,), [(2, 2)]),
        ((0, 2, 3), [(1, 1)]),
        ((9, 31, 32, 32), [(0, 1), (0, 1)]),
    ],
    ids=str,
)
def test_pad_and_gradient_match_numpy(shape, widths, mode_code, mode):
    all_widths = [(0, 0)] * (len(shape) - len(widths)) + widths
    count = int(np.prod(shape))
    # The source index of each padded element; `count` selects the constant.
    fill = {"constant_values": count} if mode == "constant" else {}
    source_indices = np.pad(np.arange(count).reshape(shape), all_widths, mode, **fill)
    pad_arguments = [pack_int32(*np.ravel(widths)), 2 * len(widths), mode_code]
    forward = [sample_uniform(shape), Out(*source_indices.shape), *pad_arguments, -3]
    check_exact("DLGpuPad", forward, lambda x: np.append(x, -3)[source_indices])
    check_operator(
        "DLGpuPad_gradient",
        [sample_uniform(source_indices.shape), Out(*shape), *pad_arguments],
        lambda dy: np.bincount(source_indices.ravel(), dy.ravel(), count)[:count],
    )


@gpu
@pytest.mark.slow
def test_arrays_of_more_than_2_to_the_32_elements_are_supported():
    """Uses two arrays of 17 GB, and copies only small results to the host."""
    row_length, row = 65_540, sample_uniform(65_540)
    handles, stream = [ctypes.POINTER(abi.DLArray)() for _ in range(2)], get_stream().handle
    for handle, length in zip(handles, (row_length, row_length + 1), strict=True):
        context_and_output = abi.create_context(0), ctypes.byref(handle)
        assert (
            abi.runtime.DLArrayAlloc(pack_int64(length, length), None, 2, *context_and_output) == 0
        )
    (square, padded), gpu_row = handles, abi.create_floats(row, 0)
    last_row = abi.create_floats(np.zeros((1, row_length + 1)), 0)
    sums = abi.create_floats(np.zeros(row_length + 1), 0)
    abi.runtime.DLGpuBroadcastTo(gpu_row.handle, square, stream)
    abi.runtime.DLGpuRelu(square, square, stream)
    abi.runtime.DLGpuPad(square, padded, pack_int32(1, 0, 1, 0), 4, 0, 0, stream)
    abi.runtime.DLGpuSlice(padded, last_row.handle, pack_int64(row_length, 0), stream)
    abi.runtime.DLGpuReduceSum(padded, sums.handle, pack_int32(0), 1, stream)
    expected = np.append(0, np.maximum(row, 0))
    np.testing.assert_array_equal(last_row.get()[0], expected)
    np.testing.assert_allclose(sums.get(), row_length * expected, rtol=1e-4)
    assert [abi.runtime.DLArrayFree(handle) for handle in handles] == [0, 0]


@pytest.mark.gpu
def test_copy_without_a_stream_is_ordered_with_the_work_of_streams():
    """Hetu's batch-norm gradient copies its results in this way."""
    stream = abi.Stream(0)
    source, copy, total = (abi.create_floats(np.zeros(1 << 18), 0) for _ in range(3))
    for value in range(1, 21):
        abi.runtime.DLGpuArraySet(source.handle, ctypes.c_float(value), stream.handle)
        assert abi.runtime.DLArrayCopyFromTo(source.handle, copy.handle, None) == 0
        operands = total.handle, copy.handle, total.handle
        abi.runtime.DLGpuMatrixElementwiseAdd(*operands, 0, stream.handle)
    assert (total.get() == 210).all()
