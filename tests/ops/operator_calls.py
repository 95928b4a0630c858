"""Calls an operator through the C ABI, with its arrays in each of several memory layouts.

All arrays of a call are in one buffer, separated by guard elements. After the call, every element
outside the outputs must be unchanged.
"""

import ctypes
import functools
import os
from dataclasses import dataclass

import numpy as np
import pytest

from support import abi

MEMORY_LAYOUTS = ("contiguous", "unaligned", "strided", "broadcast", "in_place", "overlapping")
GUARD_COUNT = 64


@functools.cache
def get_stream():
    return abi.Stream(0)


def pack_int32(*values):
    return (ctypes.c_int32 * len(values))(*values)


def pack_int64(*values):
    return abi.pack_int64(values)


def list_gpu_and_cpu(gpu_name, cpu_name):
    """Returns the parameters for a test of an operator with a GPU and a CPU implementation."""
    return [pytest.param(gpu_name, marks=pytest.mark.gpu), cpu_name]


def sample_uniform(shape, low=-2.0, high=2.0):
    test_name = os.environ.get("PYTEST_CURRENT_TEST")
    return np.array(get_rng(test_name).uniform(low, high, shape), np.float32)


def sample_ids(shape, count):
    return FixedInput(np.array(sample_uniform(shape, 0, count) // 1 % count))


@functools.cache
def get_rng(test_name):
    """Returns one generator for each test, so that its inputs do not depend on earlier tests."""
    return np.random.default_rng(7)


@dataclass
class FixedInput:
    """An input that must keep its values, so the "broadcast" layout does not apply to it."""

    values: np.ndarray


@dataclass
class InOut:
    """An array that is read and written."""

    values: np.ndarray


class Out:
    """An array that is only written."""

    def __init__(self, *shape, dtype=np.float32):
        self.values = np.full(shape, 12345).astype(dtype)


def create_table(*values):
    return FixedInput(np.array(values, np.int32))


def get_arrays(arguments):
    return {
        index: getattr(argument, "values", argument)
        for index, argument in enumerate(arguments)
        if isinstance(argument, np.ndarray | FixedInput | InOut | Out)
    }


class OperatorCall:
    """The arrays of one call in one layout. A plain numpy array in `arguments` is an input."""

    def __init__(self, name, arguments, layout="contiguous", version=1):
        self.name, self.layout, self.version = name, layout, version
        self.device = None if name.startswith(("cpu_", "Dnnl")) else 0
        self.arguments = list(arguments)
        self.first_input = self._find_first(np.ndarray)
        if layout == "broadcast" and self.first_input is not None:
            values = self.arguments[self.first_input]
            self.arguments[self.first_input] = np.broadcast_to(
                values[..., :1] if values.ndim else values, values.shape
            )
        self.arrays = get_arrays(self.arguments)
        self.outputs = [i for i in self.arrays if isinstance(self.arguments[i], InOut | Out)]
        self._assign_offsets()

    def _find_first(self, argument_type):
        return next(
            (i for i, value in enumerate(self.arguments) if isinstance(value, argument_type)), None
        )

    def _assign_offsets(self):
        capacities = {index: 2 * values.size + GUARD_COUNT for index, values in self.arrays.items()}
        aliased_output = (
            self._find_first(Out) if self.layout in ("in_place", "overlapping") else None
        )
        is_aliased = aliased_output is not None and self.first_input is not None
        if is_aliased:
            capacities[self.first_input] = max(
                capacities[self.first_input], capacities[aliased_output]
            )
        self.offsets, end = {}, GUARD_COUNT
        for index in self.arrays:
            self.offsets[index] = end + (self.layout == "unaligned")
            end += -(-capacities[index] // GUARD_COUNT) * GUARD_COUNT
        if is_aliased:
            shift = 4 if self.layout == "overlapping" else 0
            self.offsets[aliased_output] = self.offsets[self.first_input] + shift
        self.memory = np.full(end, np.nan, np.float32)
        for index in sorted(self.arrays, key=lambda index: index not in self.outputs):
            self._get_view(self.memory, index)[...] = self.arrays[index]

    def _get_strides(self, index):
        shape = self.arrays[index].shape
        if self.layout == "strided":
            return [2 * int(np.prod(shape[:axis])) for axis in range(len(shape))]
        strides = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
        if self.layout == "broadcast" and index == self.first_input and shape:
            strides[-1] = 0
        return strides

    def _get_view(self, memory, index):
        tail = memory[self.offsets[index] :].view(self.arrays[index].dtype)
        strides = [tail.itemsize * stride for stride in self._get_strides(index)]
        return np.lib.stride_tricks.as_strided(tail, self.arrays[index].shape, strides)

    def get_inputs(self):
        """Returns the arrays that the operator reads, with float32 converted to float64."""
        inputs = (
            array for i, array in self.arrays.items() if not isinstance(self.arguments[i], Out)
        )
        return [
            array.astype(np.float64) if array.dtype == np.float32 else array for array in inputs
        ]

    def run(self, expects_index_error=False):
        buffer = abi.NDArray(self.memory, self.device)
        c_arguments = [
            self._convert_argument(index, buffer.address) for index in range(len(self.arguments))
        ]
        stream_argument = [] if self.device is None else [get_stream().handle]
        assert (
            getattr(abi.get_runtime(self.version), self.name)(*c_arguments, *stream_argument) == 0
        )
        if stream_argument:
            expected_status = -1 if expects_index_error else 0
            assert abi.runtime.DLStreamSync(*stream_argument) == expected_status
        after = buffer.get()
        results = [self._get_view(after, index).copy() for index in self.outputs]
        for index in self.outputs:
            self._get_view(after, index)[...] = self._get_view(self.memory, index)
        assert np.array_equal(after.view(np.uint32), self.memory.view(np.uint32)), (
            f"{self.name} ({self.layout}) wrote outside its outputs"
        )
        return results

    def _convert_argument(self, index, base):
        if index not in self.arrays:
            argument = self.arguments[index]
            return ctypes.c_float(argument) if isinstance(argument, float) else argument
        address = base + 4 * self.offsets[index]
        array = self.arrays[index]
        dtype = array.dtype if self.version >= abi.TYPED_VERSION else None
        return abi.create_header(address, array.shape, self._get_strides(index), self.device, dtype)


def run_operator(name, *arguments, expects_index_error=False, version=1):
    """Returns the operator's output, or a list if there are several."""
    results = OperatorCall(name, arguments, version=version).run(expects_index_error)
    return results[0] if len(results) == 1 else results


def check_operator(name, arguments, reference, tolerance=2e-6, version=1):
    """Compares the outputs with `reference`, which receives the input arrays as float64.

    The allowed error is `tolerance` times the sum of the expected value and the output's RMS.
    Integer outputs must be equal.
    """
    is_small = max(values.size for values in get_arrays(arguments).values()) < 1 << 18
    for layout in MEMORY_LAYOUTS if is_small else MEMORY_LAYOUTS[:2]:
        call = OperatorCall(name, arguments, layout, version)
        with np.errstate(all="ignore"):
            expected = reference(*call.get_inputs())
        expected = expected if isinstance(expected, tuple) else (expected,)
        for actual, expected_output in zip(call.run(), expected, strict=True):
            expected_output = np.reshape(expected_output, actual.shape)
            if actual.dtype != np.float32:
                np.testing.assert_array_equal(actual, expected_output, err_msg=layout)
                continue
            finite = expected_output[np.isfinite(expected_output)]
            scale = max(np.sqrt(np.mean(finite**2)), 1) if finite.size else 0
            np.testing.assert_allclose(
                actual, expected_output, rtol=tolerance, atol=tolerance * scale, err_msg=layout
            )
