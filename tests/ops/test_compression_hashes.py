"""The hashes of compressed embeddings."""

from ctypes import c_bool

import numpy as np
import pytest
from operator_calls import FixedInput, Out, check_operator, run_operator

pytestmark = pytest.mark.gpu
INT32 = np.iinfo(np.int32)
ID_SHAPES = [(7, 13), (5,), (0, 3)]


def sample_int32(shape, low=INT32.min, high=INT32.max):
    """Includes both bounds."""
    values = np.random.default_rng(high).integers(low, high, shape, np.int32, endpoint=True)
    values.flat[:2] = low, high
    return values


def divide_toward_zero(ids, divisor):
    return np.trunc(ids / divisor).astype(np.int64)


@pytest.mark.parametrize("divisor", [1, 97, INT32.max])
@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("DLGpuModHash", np.fmod),
        ("DLGpuDivHash", divide_toward_zero),
        ("DLGpuModHashNegative", lambda ids, divisor: np.where(ids < 0, ~ids % divisor, ~ids)),
    ],
)
def test_elementwise_hash(name, reference, divisor):
    for shape in ID_SHAPES:
        arguments = [sample_int32(shape), Out(*shape, dtype=np.int32), divisor]
        check_operator(name, arguments, lambda ids: reference(ids, divisor), version=6)


@pytest.mark.parametrize("shape", ID_SHAPES)
@pytest.mark.parametrize(("digit_count", "base"), [(3, 97), (1, 1), (35, 2)])
def test_compositional_hash(shape, digit_count, base):
    def extract_digits(ids):
        powers = base ** np.arange(digit_count)
        return np.fmod(divide_toward_zero(ids[..., None], powers), base)

    arguments = [sample_int32(shape), Out(*shape, digit_count, dtype=np.int32), digit_count, base]
    check_operator("DLGpuCompoHash", arguments, extract_digits, version=6)


@pytest.mark.parametrize("shape", ID_SHAPES)
@pytest.mark.parametrize("uses_slot", [False, True])
def test_robe_hashes(shape, uses_slot):
    prime, array_len, width, block_count = 2038074743, 1009, 15, 3
    coefficients = np.array([prime, *sample_int32(9, 1, prime - 1)], np.int32)
    columns = np.arange(width)

    def hash_linear(ids, first, terms, addends):
        constant, per_term, per_id, per_slot = coefficients[first : first + 4].astype(np.int64)
        row_hashes = constant + per_id * ids + per_slot * uses_slot * np.arange(shape[-1])
        return (row_hashes[..., None] + per_term * terms + addends) % prime

    inputs = [sample_int32(shape), FixedInput(coefficients)]
    output = Out(*shape, width, dtype=np.int32)
    check_operator(
        "DLGpuRobeHash",
        [*inputs, output, array_len, width, block_count, c_bool(uses_slot)],
        lambda ids, _: hash_linear(ids, 1, *np.divmod(columns, width // block_count)) % array_len,
        version=6,
    )
    check_operator(
        "DLGpuRobeSign",
        [*inputs, Out(*shape, width), width, c_bool(uses_slot)],
        lambda ids, _: hash_linear(ids, 5, columns, 0) % 2 * 2 - 1,
        version=6,
    )


@pytest.mark.parametrize("bucket_count", [2, 1000, 10**6])
@pytest.mark.parametrize(("is_normal", "width"), [(False, 7), (True, 34)])
def test_dense_hash_encoding(is_normal, width, bucket_count):
    """The products overflow int32, and some moduli are 0 or negative."""
    epsilon = 2.0**-40

    def encode(ids, slopes, biases, primes):
        fractions = (ids[..., None] * slopes + biases) % primes % bucket_count / (bucket_count - 1)
        if not is_normal:
            return 2 * fractions - 1
        radii = np.sqrt(-2 * np.log(np.maximum(fractions[..., ::2], epsilon)))
        return (radii * np.exp(2j * np.pi * fractions[..., 1::2])).view(np.float64)

    primes = np.array([0, -1, -7, *sample_int32(width - 3, 10**6, 10**7)], np.int32)
    tables = [sample_int32(width, 1, 10**6), sample_int32(width, 1, 10**5), primes]
    arguments = [sample_int32((5, 11)), *tables, Out(5, 11, width)]
    arguments += [bucket_count, c_bool(is_normal), epsilon]
    check_operator("DLGpuLearnHash", arguments, encode, tolerance=2e-7, version=6)


def test_robe_hash_accepts_a_modulus_of_zero():
    arguments = sample_int32(4), np.zeros(9, np.int32), Out(4, 2, dtype=np.int32), 5, 2, 1
    assert not run_operator("DLGpuRobeHash", *arguments, c_bool(True), version=6).any()
