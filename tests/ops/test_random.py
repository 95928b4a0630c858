import ctypes
import sys

import numpy as np
import pytest
import scipy
from operator_calls import Out, check_operator, list_gpu_and_cpu, run_operator, sample_uniform

from support.paths import ROOT
from support.process import run_command

gpu = pytest.mark.gpu
COUNT = 1_000_003
#: The name and the parameters of each distribution in scipy.stats, which is slow to import.
DISTRIBUTIONS = {
    "Uniform": ("uniform", -1, 4),
    "Normal": ("norm", -1, 3),
    "TruncatedNormal": ("truncnorm", -2, 2, -1, 3),
}
parametrize_distributions = pytest.mark.parametrize("distribution", DISTRIBUTIONS)
parametrize_devices = pytest.mark.parametrize("prefix", list_gpu_and_cpu("DLGpu", "cpu_"))


def run_initializer(prefix, distribution, seed, count=COUNT):
    return run_operator(f"{prefix}{distribution}Init", Out(count), -1.0, 3.0, ctypes.c_uint64(seed))


@parametrize_devices
@parametrize_distributions
def test_initializer_follows_its_distribution(prefix, distribution):
    values = run_initializer(prefix, distribution, 5)
    scipy_name, *parameters = DISTRIBUTIONS[distribution]
    expected = getattr(scipy.stats, scipy_name)(*parameters)
    low, high = expected.support()
    assert scipy.stats.kstest(values, expected.cdf).pvalue > 1e-4
    assert low <= values.min() and values.max() <= high
    # Hetu assigns consecutive seeds to consecutive layers.
    others = [
        run_initializer(prefix, distribution, 6),
        run_initializer(prefix, distribution, 5 + (1 << 32)),
    ]
    others += [np.roll(sequence, lag) for sequence in (values, others[0]) for lag in (1, 2, 3, 4)]
    assert np.abs(np.corrcoef(values, others)[0, 1:]).max() < 4 / np.sqrt(COUNT)


@parametrize_devices
@parametrize_distributions
@pytest.mark.parametrize("shape", [(0,), (), (7, 3), (5, 8)], ids=str)
def test_each_value_depends_only_on_seed_and_index(prefix, distribution, shape):
    first = run_initializer(prefix, distribution, 9, 100)[: np.prod(shape, dtype=int)]
    arguments = [Out(*shape), -1.0, 3.0, ctypes.c_uint64(9)]
    check_operator(f"{prefix}{distribution}Init", arguments, lambda: first, tolerance=0)


@gpu
@parametrize_distributions
def test_gpu_and_cpu_generate_the_same_values(distribution):
    seed = 0x1234_5678_9ABC
    np.testing.assert_allclose(
        run_initializer("DLGpu", distribution, seed, 999),
        run_initializer("cpu_", distribution, seed, 999),
        atol=2e-5,
    )


def assert_is_dropout(y, x, rate):
    """Asserts that `y` is a dropout of `x`, and returns the mask."""
    mask = y != 0
    np.testing.assert_allclose(y, x * mask / (1 - rate), rtol=1e-6)
    return mask


def assert_fraction(mask, fraction):
    assert abs(mask.mean() - fraction) < 6 * np.sqrt(fraction * (1 - fraction) / mask.size)


@gpu
@pytest.mark.parametrize("name", ["DLGpuDropout", "DLGpuDropout2d"])
def test_dropout_and_gradient_use_the_same_mask(name):
    shape, seeds = (61, 67, 2, 2), [ctypes.c_uint64(), ctypes.c_uint64()]
    x = sample_uniform(shape, 1, 2)
    masks = [
        assert_is_dropout(run_operator(name, x, 0.25, Out(*shape), ctypes.byref(seed)), x, 0.25)
        for seed in seeds
    ]
    channel_masks = [mask[..., 0, 0] for mask in masks]
    assert_fraction(channel_masks[0], 0.75)
    assert_fraction(channel_masks[0] & channel_masks[1], 0.75**2)
    assert (masks[0] == masks[0][..., :1, :1]).all() == (name == "DLGpuDropout2d")
    gradient = [sample_uniform(shape), 0.25, Out(*shape), seeds[0]]
    check_operator(f"{name}Gradient", gradient, lambda dy: dy * masks[0] / 0.75)


@gpu
@pytest.mark.parametrize(("rate", "factor"), [(0.0, 1), (1.0, 0)])
@pytest.mark.parametrize("shape", [(0, 1, 2, 2), (3, 5, 1, 3)], ids=str)
@pytest.mark.parametrize("name", ["DLGpuDropout", "DLGpuDropout2d"])
def test_dropout_rates_0_and_1_are_exact(name, shape, rate, factor):
    arguments = [sample_uniform(shape), rate, Out(*shape), ctypes.pointer(ctypes.c_uint64())]
    check_operator(name, arguments, lambda x: x * factor, tolerance=0)


@gpu
def test_cudnn_dropout_keeps_its_mask_in_the_reserve_space():
    x, sizes = sample_uniform((50, 41), 1, 2), (ctypes.c_int32 * 2)(-1, -1)
    reserve = [sizes, ctypes.pointer(ctypes.c_void_p())]
    mask = assert_is_dropout(
        run_operator("CuDNN_DLGpuDropout", x, 0.25, Out(50, 41), *reserve, 1), x, 0.25
    )
    assert_fraction(mask, 0.75)
    assert list(sizes) == [0, -1]
    check_operator(
        "CuDNN_DLGpuDropout_gradient", [x, 0.25, Out(50, 41), *reserve], lambda dy: dy * mask / 0.75
    )


def test_cpu_dropout_keeps_its_masks_for_one_step():
    layers, steps = [sample_uniform((50, 41), 1, 2), sample_uniform((999,), 1, 2)], []
    for _ in range(2):
        steps.append(
            [
                assert_is_dropout(run_operator("cpu_Dropout", x, 0.75, Out(*x.shape)), x, 0.25)
                for x in layers
            ]
        )
        for dy, mask in zip(layers, steps[-1], strict=True):
            arguments = [dy, 0.75, Out(*dy.shape)]
            check_operator(
                "cpu_Dropout_Gradient", arguments, lambda dy, mask=mask: dy * mask / 0.75
            )
    assert_fraction(steps[0][0], 0.75)
    assert_fraction(steps[0][0] & steps[1][0], 0.75**2)


def test_forked_processes_generate_independent_masks(tmp_path):
    environment = {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/tests/ops", "HETU_GPUS": "host"}
    script = ROOT / "tests/ops/scripts/forked_dropout.py"
    status, output = run_command([sys.executable, script, tmp_path], environment)
    assert status == 0, output
    parent, *children = (np.load(tmp_path / f"{name}.npz") for name in ("parent", "0", "1"))
    for process in parent, *children:
        np.testing.assert_array_equal(process["inherited_gradient"], parent["before_fork"])
        np.testing.assert_array_equal(process["gradient"], process["same_step"])
        np.testing.assert_array_equal(process["initial_values"], parent["initial_values"])
    for key in "same_step", "next_step", "stored_seed":
        for first, second in (parent, children[0]), (parent, children[1]), children:
            assert_fraction(first[key] == second[key], 0.5)


@parametrize_devices
def test_seed_gives_the_values_of_the_first_release(prefix):
    values = run_operator(f"{prefix}TruncatedNormalInit", Out(1000), 0.0, 1.0, ctypes.c_uint64(7))
    moments = [np.sum(values.astype(np.float64) ** power) for power in (1, 2)]
    np.testing.assert_allclose(moments, [28.671019, 771.622291], rtol=1e-5)
