"""The layout operators that later commits of Hetu add, and the dtypes of ABI version 6."""

import numpy as np
import pytest
from operator_calls import (
    FixedInput,
    InOut,
    Out,
    check_operator,
    create_table,
    pack_int32,
    run_operator,
    sample_uniform,
)
from test_invalid_operands import assert_rejected

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("shape", "axis", "offset", "length"),
    [
        ((9, 8), 0, 2, 5),
        ((9, 7), 0, 1, 3),
        ((3, 24), 1, 8, 12),
        ((2, 7, 3), -2, 4, 3),
        ((2, 3), 1, 3, 0),
    ],
)
def test_concatenation_of_one_part(shape, axis, offset, length):
    whole = sample_uniform(shape)
    index = (*[slice(None)] * (axis % len(shape)), slice(offset, offset + length))
    part = sample_uniform(whole[index].shape)
    expected = whole.copy()
    expected[index] = part
    arguments = [FixedInput(part), InOut(whole), axis, offset]
    check_operator("DLGpuConcatenate", arguments, lambda *_: expected, version=2)
    arguments = [whole, Out(*part.shape), axis, offset]
    check_operator("DLGpuConcatenate_gradient", arguments, lambda dy: dy[index], version=6)


@pytest.mark.parametrize(
    ("shape", "repeats"),
    [
        ((3,), (4,)),
        ((2, 8), (3, 2)),
        ((3, 1), (2, 1, 5)),
        ((2, 3, 2, 3), (2, 2, 3, 2)),
        ((2, 3), (0, 2)),
        ((0, 3), (1, 2)),
    ],
)
def test_repeat_and_its_gradient(shape, repeats):
    x = sample_uniform(shape)
    sources = np.tile(np.arange(x.size).reshape(shape), repeats)
    check_operator("DLGpuRepeat", [x, Out(*sources.shape)], lambda x: np.tile(x, repeats))
    check_operator(
        "DLGpuRepeatGradient",
        [sample_uniform(sources.shape), Out(*shape)],
        lambda dy: np.bincount(sources.ravel(), dy.ravel(), x.size),
    )


def test_broadcast_table_with_more_axes_than_the_output_repeats():
    tables = [create_table(24, 12, 4, 1), create_table(2, 1, 3, 4)]
    arguments = [sample_uniform((2, 3, 4)), Out(2, 6, 4), *tables]
    name = "DLGpuBroadcastShapeSimple"
    check_operator(name, arguments, lambda x, *_: np.tile(x, (2, 1)), version=6)


@pytest.mark.parametrize("shape", [(3, 5, 7), (1, 2, 200), (2, 0, 3)])
@pytest.mark.parametrize(
    ("shifts", "axes"),
    [((4,), None), ((-(2**31),), None), ((1,), (1,)), ((2, -3, 11, 1), (0, 1, -1, 2))],
)
def test_roll(shape, shifts, axes):
    lists = [pack_int32(*shifts), axes and pack_int32(*axes), len(shifts)]
    arguments = [sample_uniform(shape), *lists, Out(*shape)]
    check_operator("DLGpuRoll", arguments, lambda x: np.roll(x, shifts, axes))


@pytest.mark.parametrize(
    ("starts", "ends"), [((1, 0, 2), (3, 5, 7)), ((0, 0, 0), (4, 5, 8)), ((4, 1, 1), (4, 2, 2))]
)
def test_slice_assignment(starts, ends):
    x, source = sample_uniform((4, 5, 8)), sample_uniform((6, 5, 9))
    index, bounds = tuple(map(slice, starts, ends)), [pack_int32(*starts), pack_int32(*ends)]

    def assign_values(x, values):
        x[index] = values
        return x

    def assign_source(x, source):
        return assign_values(x, source[2:, :, 1:][tuple(map(slice, x[index].shape))])

    arguments = [x, Out(*x.shape), 2.5, *bounds]
    check_operator("DLGpuSliceAssign", arguments, lambda x: assign_values(x, 2.5))
    rest = [source, Out(*x.shape), *bounds, pack_int32(2, 0, 1)]
    check_operator("DLGpuSliceAssignMatrix", [x, *rest], assign_source)
    # Here `source` is the input that overlaps the output.
    check_operator("DLGpuSliceAssignMatrix", [FixedInput(x), *rest], assign_source)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int16", "uint16", "int8", "uint8"])
def test_reshape_takes_each_dtype(dtype):
    x = np.arange(-50, 55).astype(dtype).reshape(3, 35)
    check_operator("DLGpuReshape", [x, Out(15, 7, dtype=dtype)], lambda x: x, version=6)


@pytest.mark.parametrize("output_dtype", [np.int32, np.float32])
def test_int32_bits_are_moved_whatever_the_output_declares(output_dtype):
    x = np.int32([[0, 1, -1], [2**31 - 1, -(2**31), 0x7F800001], [7, 8, 9]])

    def create_unsigned_table(*values):
        return np.uint32(values)

    for name, inputs, rest, expected in [
        ("DLGpuReshape", [x], [], x.ravel()),
        ("DLGpuBroadcastShapeSimple", [x[1]], [None, create_table(3, 1)], x[[1, 1, 1]].T),
        ("DLGpuBroadcastTo", [x], [], np.stack([x, x])),
        ("DLGpuTransposeSimple", [x], [create_unsigned_table(3, 1, 3, 1, 1, 0)], x.T),
        ("DLGpuTranspose", [x], [pack_int32(1, 0)], x.T),
        ("DLGpuSliceSimple", [x], [create_unsigned_table(1, 0, 3, 3, 2, 3)], x[1:]),
        ("DLGpuConcat", [x, x], [1], np.hstack([x, x])),
        ("DLGpuConcatenate", [x], [0, 0], x),
        ("DLGpuPad", [x], [pack_int32(1, 0), 2, 0, 0], np.pad(x, [(0, 0), (1, 0)])),
    ]:
        output = Out(*expected.shape, dtype=output_dtype)
        actual = run_operator(name, *inputs, output, *rest, version=6)
        np.testing.assert_array_equal(actual.view(np.int32), expected, err_msg=name)


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("DLGpuConcatenate", "x, Out(2, 5), 1, 3", "`offset` is 3; expected 0 to 2"),
        ("DLGpuRepeat", "x, Out(4, 4)", "shape [4, 4] is not a multiple of [2, 3]"),
        (
            "DLGpuSliceAssign",
            "x, Out(2, 3), 0.0, pack_int32(0, 0), pack_int32(1, 4)",
            "`ends` is [1, 4]; expected ranges within shape [2, 3]",
        ),
        ("DLGpuReshape", "x, Out(6, dtype='int8'), version=6", "dtype f32; expected one of 1 byte"),
    ],
)
def test_invalid_input_is_rejected(name, arguments, cause):
    assert_rejected(name, arguments, cause)
