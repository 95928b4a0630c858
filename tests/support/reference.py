"""The expected result of each collective in numpy, and a check for any kind of memory."""

import functools

import numpy as np

import hetu_runtime
from support import ranks
from support.abi import NDArray

REDUCING_COLLECTIVES = ["all_reduce", "reduce", "reduce_scatter"]
COPYING_COLLECTIVES = ["broadcast", "all_gather", "scatter", "gather", "all_to_all"]
UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum, "avg": np.add}
BITWISE_UFUNCS = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}


@functools.cache
def list_dtypes():
    # This import takes most of a second, and only ranks need it.
    import ml_dtypes

    narrow_floats = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
    return list(map(np.dtype, [*"?bBhHiIlLefdFD", *narrow_floats]))


def is_narrow_float(dtype):
    return "float" in dtype.name and dtype.itemsize < 4


def list_ops(dtype):
    undefined = {"c": ["max", "min"], "b": ["avg"]}.get(dtype.kind, [])
    return [op for op in UFUNCS if op not in undefined] + [*BITWISE_UFUNCS] * (dtype.kind in "iub")


def reduce_in_rank_order(op, inputs):
    """Reduces over axis 0. Narrow floats accumulate in float32; integer averages are exact."""
    dtype, size = inputs.dtype, len(inputs)
    if op == "avg" and dtype.kind in "iu":
        total = inputs.astype(object).sum(axis=0)
        return np.where(total < 0, -(-total // size), total // size).astype(dtype)
    widened = inputs.astype(np.float32) if is_narrow_float(dtype) else inputs
    with np.errstate(all="ignore"):
        total = functools.reduce((UFUNCS | BITWISE_UFUNCS)[op], widened)
        if op == "avg":
            total = (total.view(total.real.dtype) / size).view(total.dtype)
        return total.astype(dtype)


def sample_inputs(rng, dtype, shape, op, any_order):
    """Returns random inputs. With `any_order`, their reduction is independent of its order."""
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    is_exact = any_order or (dtype.kind == "c" and op == "prod")  # numpy may use FMA
    parts = rng.integers(-4, 5, (2, *shape)) if is_exact else rng.normal(size=(2, *shape))
    numbers = (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)
    if op in ("max", "min"):
        numbers[rng.random(shape) < 0.1] = np.nan
    return numbers


class GuardedBuffer:
    """A "gpu", "shared" or "private" byte buffer, filled with guard bytes."""

    def __init__(self, memory_kind, byte_count):
        self.memory_kind = memory_kind
        if memory_kind == "gpu":
            self.storage = NDArray(np.full(byte_count, 0xA5, np.uint8), ranks.get_device())
        else:
            allocate = hetu_runtime.empty if memory_kind == "shared" else np.empty
            self.storage = allocate(byte_count, np.uint8)
            self.storage[:] = 0xA5

    def read(self):
        return self.storage.get() if self.memory_kind == "gpu" else self.storage.copy()

    def write(self, offset, data):
        contents = self.storage.get() if self.memory_kind == "gpu" else self.storage
        contents[offset : offset + data.nbytes] = data.reshape(-1).view(np.uint8)
        if self.memory_kind == "gpu":
            self.storage.set(contents)

    def view_array(self, offset, shape, dtype):
        if self.memory_kind == "gpu":
            return self.storage.view(offset, shape, dtype)
        return np.ndarray(shape, dtype, self.storage, offset)


def check_collective(
    comm, rng, kind, dtype, op, count, in_place, memory_kind, misalignment=0, any_order=True
):
    """Runs one collective and compares every byte of its buffer. `rng` is equal on all ranks."""
    rank, size, root = comm.rank, comm.size, int(rng.integers(comm.size))
    splits_input = kind in ("reduce_scatter", "scatter", "all_to_all")
    concatenates = kind in ("all_gather", "gather", "all_to_all")
    inputs = sample_inputs(rng, dtype, (size, size if splits_input else 1, count), op, any_order)
    received = inputs[:, rank if splits_input else 0]
    if kind in REDUCING_COLLECTIVES:
        expected = reduce_in_rank_order(op, received)
    else:
        expected = received if concatenates else received[root]

    block_bytes, start = count * dtype.itemsize, 64 + misalignment
    source_offset, target_offset = start, start + (size * block_bytes + 127) // 64 * 64
    if in_place or kind == "broadcast":
        source_offset = start + rank * block_bytes * (concatenates and not splits_input)
        target_offset = start + rank * block_bytes * (splits_input and not concatenates)
    buffer = GuardedBuffer(memory_kind, start + 2 * size * block_bytes + 256)
    buffer.write(source_offset, inputs[rank])
    source = buffer.view_array(source_offset, (size, count) if splits_input else (count,), dtype)
    target = buffer.view_array(target_offset, expected.shape, dtype)
    before = buffer.read()

    arguments = {
        "all_reduce": (source, target, op),
        "reduce": (source, target, root, op),
        "reduce_scatter": (source, target, count, op),
        "broadcast": (source, root),
        "all_gather": (source, target, count),
        "all_to_all": (source, target),
    }
    getattr(comm, kind)(*arguments.get(kind, (source, target, root)))

    after, output = buffer.read(), slice(target_offset, target_offset + expected.nbytes)
    case = f"{kind}({count} x {dtype}, {op}, {root=}, {in_place=})"
    case += f" in {memory_kind} memory with {misalignment=} on rank {rank}"
    if rank == root or kind not in ("reduce", "gather"):
        actual_values, expected_values = after[output].copy().view(dtype), expected.reshape(-1)
        if is_narrow_float(dtype):
            actual_values = actual_values.astype(np.float32)
            expected_values = expected_values.astype(np.float32)
        assert np.array_equal(actual_values, expected_values, equal_nan=dtype.kind != "b"), case
        after[output] = before[output]
    assert np.array_equal(after, before), f"{case} wrote outside its output"
