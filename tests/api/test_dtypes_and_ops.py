"""Opaque dtypes, 8-bit floats, scaled sums, and lists of several dtypes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hetu_runtime import ScaledSum
from support import ranks
from support.job import run_job
from support.layouts import parametrize_layouts
from support.reference import (
    GuardedBuffer,
    is_narrow_float,
    list_dtypes,
    reduce_in_rank_order,
    sample_inputs,
)


def create_array(values):
    """Returns a copy of `values` in this layout's memory, and a function that reads it."""
    buffer = GuardedBuffer("gpu" if ranks.uses_gpu() else "private", values.nbytes + 4)
    buffer.write(0, values)
    array = buffer.view_array(0, values.shape, values.dtype)
    return array, lambda: buffer.read()[: values.nbytes].view(values.dtype).reshape(values.shape)


def check_opaque_dtypes(rank, size):
    comm, peer = ranks.create_group(), 1 - rank
    for dtype in map(np.dtype, [">f4", "M8[s]", "S3", "U2", "g", "i1,f8,2u2"]):
        all_bytes = np.arange(12 * dtype.itemsize, dtype=np.uint8).reshape(2, 2, -1)
        inputs = all_bytes.view(dtype)
        for method, arguments, expected in [
            (comm.all_to_all, (), all_bytes[:, rank]),
            (comm.all_gather, (3,), all_bytes[:, 0]),
            (comm.all_to_all_uneven, ([3, 3], [3, 3]), all_bytes[:, rank]),
            (comm.send_recv, (peer,), all_bytes[peer]),
        ]:
            (source, _), (target, read) = create_array(inputs[rank]), create_array(inputs[0])
            method(source, target, *arguments)
            assert read().tobytes() == expected.tobytes(), (dtype, method)
        comm.broadcast(source, 1)
        with pytest.raises(TypeError, match="can be transferred but not reduced"):
            comm.all_reduce(source, source)
        with pytest.raises(ValueError, match="count 4 needs at least 4 elements"):
            comm.all_gather(source, target, 4)
        for other in np.uint8, f"V{dtype.itemsize}":
            with pytest.raises(TypeError, match="must have one dtype"):
                comm.all_to_all(source, create_array(all_bytes[0].view(other))[0])
    dates = np.arange(6).astype("M8[D]") + rank
    comm.broadcast(dates[::2], 1)
    assert dates.astype(int).tolist() == [1, 1 + rank, 3, 3 + rank, 5, 5 + rank]


@parametrize_layouts("host", "emulated", "cuda_ipc")
def test_copying_calls_take_any_fixed_size_dtype(layout):
    run_job(check_opaque_dtypes, 2, layout=layout)


def check_float8_pairs(rank, size):
    comm = ranks.create_group()
    for dtype in filter(lambda dtype: dtype.name.startswith("float8"), list_dtypes()):
        inputs = np.indices((256, 256), np.uint8).view(dtype)
        for op in "sum", "prod", "avg", "max", "min":
            array, read = create_array(inputs[rank])
            comm.all_reduce(array, array, op)
            expected = reduce_in_rank_order(op, inputs).astype(np.float32)
            assert_array_equal(read().astype(np.float32), expected, f"{op} of {dtype}")


@parametrize_layouts("host", "cuda_ipc")
def test_every_pair_of_float8_values_matches_ml_dtypes(layout):
    run_job(check_float8_pairs, 2, layout=layout)


def scale_like_the_library(values, scale):
    parts = values.astype(np.float32) if is_narrow_float(values.dtype) else values
    real_dtype = parts.real.dtype
    return (parts.view(real_dtype) * real_dtype.type(scale)).view(parts.dtype).astype(values.dtype)


def check_scaled_sums(rank, size):
    comm, rng = ranks.create_group(), np.random.default_rng(5)
    scales = [0.3, -1.7]
    op = ScaledSum(scales[rank])
    for dtype in filter(lambda dtype: dtype.kind not in "iub", list_dtypes()):
        inputs = sample_inputs(rng, dtype, (2, 2, 1027), "sum", False)
        scaled = np.stack(list(map(scale_like_the_library, inputs, scales)))
        expected = reduce_in_rank_order("sum", scaled)
        source, read_source = create_array(inputs[rank])
        target, read = create_array(np.zeros_like(expected))
        comm.reduce_scatter(source, target, 1027, op)
        assert read()[0].tobytes() == expected[rank].tobytes(), dtype
        comm.reduce(source, target, 1, op)
        assert rank == 0 or read().tobytes() == expected.tobytes(), dtype
        assert read_source().tobytes() == inputs[rank].tobytes()
        comm.all_reduce([source], [source], op)
        assert read_source().tobytes() == expected.tobytes(), dtype
    array, read = create_array(np.ones(5, np.float32))
    with comm.group():
        comm.all_reduce(array, array)
        comm.all_reduce(array, array, ScaledSum(rank + 2))
    assert (read() == 10).all()
    integers, _ = create_array(np.ones(5, np.int32))
    with pytest.raises(ValueError, match="needs a floating-point dtype, not i32"):
        comm.all_reduce(integers, integers, op)


@parametrize_layouts("host", "multi_host", "emulated", "cuda_ipc", "nccl")
def test_scaled_sum_scales_a_copy_of_each_input(layout):
    run_job(check_scaled_sums, 2, layout=layout)


def check_mixed_lists(rank, size):
    comm = ranks.create_group()
    inputs = [np.full(index + 1, rank + 1, dtype) for index, dtype in enumerate("fdfDiei")]
    arrays, readers = zip(*map(create_array, inputs), strict=True)
    with pytest.raises(ValueError, match="max is not defined for complex128"):
        comm.all_reduce(arrays, arrays, "max")
    for read, values in zip(readers, inputs, strict=True):
        assert_array_equal(read(), values)
    comm.all_reduce(arrays, arrays)
    assert [read().tolist() for read in readers] == [[3] * len(values) for values in inputs]


@parametrize_layouts("host", "emulated", "cuda_ipc")
def test_list_of_several_dtypes_is_reduced_or_left_unchanged(layout):
    run_job(check_mixed_lists, 2, layout=layout)
