"""The global random state of ABI version 6, and the dropout gradients from version 3 on."""

import ctypes

import numpy as np
import pytest
import scipy
from operator_calls import Out, check_operator, list_gpu_and_cpu, run_operator, sample_uniform
from test_random import assert_fraction, assert_is_dropout, parametrize_devices

from support import abi

gpu = pytest.mark.gpu
COUNT = 100_003
DISTRIBUTIONS = ["Uniform", "Normal", "TruncatedNormal", "ReversedTruncatedNormal"]


def get_state():
    runtime = abi.get_runtime(6)
    runtime.GetSeed.restype = runtime.GetSeedSeqNum.restype = ctypes.c_uint64
    return runtime.GetSeed(), runtime.GetSeedSeqNum()


def set_state(seed, sequence_number):
    runtime = abi.get_runtime(6)
    assert runtime.SetRandomSeed(ctypes.c_uint64(seed)) == 0
    assert runtime.StepSeqNum(ctypes.c_uint64(sequence_number - get_state()[1])) == 0


def run_initializer(prefix, distribution, state, count=COUNT):
    set_state(*state)
    return run_operator(f"{prefix}{distribution}Init", Out(count), -1.0, 3.0, version=6)


def test_state_holds_64_bits_and_the_sequence_number_wraps():
    for state in (2**64 - 3, 2**63 + 5), (7, 0), (7, 2**64 - 1):
        set_state(*state)
        assert get_state() == state
    abi.get_runtime(6).SetRandomSeed(ctypes.c_uint64(8))
    assert get_state() == (8, 2**64 - 1)
    run_operator("cpu_UniformInit", Out(3), 0.0, 1.0, version=6)
    assert get_state() == (8, 0)


@parametrize_devices
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_initializer_follows_its_distribution(prefix, distribution):
    values = run_initializer(prefix, distribution, (5, 10))
    assert get_state() == (5, 11)
    z, stats = (values.astype(float) + 1) / 3, scipy.stats
    if distribution == "ReversedTruncatedNormal":
        assert_fraction(z > 0, 0.5)
        assert abs(z).min() > 2 - 1e-6
    samples, expected = {
        "Uniform": (values, stats.uniform(-1, 4)),
        "Normal": (z, stats.norm()),
        "TruncatedNormal": (z, stats.truncnorm(-2, 2)),
        "ReversedTruncatedNormal": (abs(z), stats.truncnorm(2, np.inf)),
    }[distribution]
    assert stats.kstest(samples, expected.cdf).pvalue > 1e-4
    np.testing.assert_array_equal(run_initializer(prefix, distribution, (5, 10), 99), values[:99])


@parametrize_devices
def test_initializer_writes_float32_bits_to_an_integer_array(prefix):
    expected = run_initializer(prefix, "Uniform", (5, 10), 9)
    set_state(5, 10)
    bits = run_operator(f"{prefix}UniformInit", Out(9, dtype=np.uint32), -1.0, 3.0, version=6)
    np.testing.assert_array_equal(bits.view(np.float32), expected)


@parametrize_devices
def test_different_states_give_independent_streams(prefix):
    states = [(5, 10), (5, 11), (6, 10), (6, 9), (11, 4), (5, 10 + 2**32), (5 + 2**32, 10)]
    streams = [run_initializer(prefix, "Uniform", state) for state in states]
    streams += [np.roll(streams[0], lag) for lag in (-4, -1, 1, 4)]
    assert np.abs(np.triu(np.corrcoef(streams), 1)).max() < 5 / np.sqrt(COUNT)


@gpu
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_gpu_and_cpu_generate_the_same_values(distribution):
    state = 0x1234_5678_9ABC, 0xFEDC_BA98_7654
    gpu_values, cpu_values = (
        run_initializer(prefix, distribution, state, 999) for prefix in ("DLGpu", "cpu_")
    )
    np.testing.assert_allclose(gpu_values, cpu_values, atol=2e-5)


@gpu
def test_gumbel_initializer_follows_its_distribution():
    set_state(3, 0)
    values = run_operator("DLGpuGumbelInit", Out(COUNT), version=6)
    assert np.isfinite(values).all() and get_state() == (3, 1)
    assert scipy.stats.kstest(values, scipy.stats.gumbel_r.cdf).pvalue > 1e-4


@gpu
@pytest.mark.parametrize(("low", "high"), [(-3, 4), (5, 6), (-(2**31), 2**30)])
def test_random_integers_are_uniform(low, high):
    set_state(3, 0)
    values = run_operator("DLGpuRandomInt", Out(COUNT, dtype=np.int32), low, high, version=6)
    assert low <= values.min() and values.max() < high
    if high - low > 1:
        bucket_count = min(high - low, 12)
        offsets = values.astype(np.int64) - low
        for buckets in offsets % bucket_count, offsets * bucket_count // (high - low):
            counts = np.bincount(buckets, minlength=bucket_count)
            assert scipy.stats.chisquare(counts).pvalue > 1e-4


@gpu
def test_random_integers_of_a_small_range_use_64_bits():
    """A range of 256 times the size has the same random bits, so it only adds eight low bits."""
    samples = []
    for high in (10**7, 256 * 10**7):
        set_state(3, 0)
        output, low = Out(COUNT, dtype=np.int32), -(2**31)
        samples.append(run_operator("DLGpuRandomInt", output, low, low + high, version=6))
    small, large = np.int64(samples) + 2**31
    np.testing.assert_array_equal(small, large // 256)


@pytest.mark.parametrize("name", list_gpu_and_cpu("DLGpuDropout", "cpu_Dropout"))
def test_dropout_mask_is_recomputed_from_its_sequence_number(name):
    gradient_name, probability = {
        "DLGpuDropout": ("DLGpuDropoutGradient_recompute", 0.25),
        "cpu_Dropout": ("cpu_Dropout_Gradient", 0.75),
    }[name]
    set_state(9, 20)
    x, output = sample_uniform((50, 41), 1, 2), Out(50, 41)
    masks = [
        assert_is_dropout(run_operator(name, x, probability, output, version=6), x, 0.25)
        for _ in range(2)
    ]
    assert_fraction(masks[0], 0.75)
    assert_fraction(masks[0] & masks[1], 0.75**2)
    for sequence_number, mask in enumerate(masks, 21):
        arguments = [sample_uniform(x.shape), probability, output, ctypes.c_uint64(sequence_number)]
        check_operator(gradient_name, arguments, lambda dy, mask=mask: dy * mask / 0.75, version=6)
    assert get_state() == (9, 22)


@gpu
@pytest.mark.parametrize("version", [3, 5])
def test_both_dropout_gradients_use_the_forward_mask(version):
    x, dy, output = sample_uniform((50, 41), 1, 2), sample_uniform((50, 41)), Out(50, 41)
    seed = ctypes.c_uint64()
    y = run_operator("DLGpuDropout", 1e-12 * x, 0.25, output, ctypes.byref(seed), version=version)
    for name, arguments in (
        ("DLGpuDropoutGradient_recompute", [dy, 0.25, output, seed]),
        ("DLGpuDropoutGradient", [dy, y, 0.25, output]),
    ):
        check_operator(name, arguments, lambda dy, *_: dy * (y != 0) / 0.75, version=version)
