"""The examples of 149095d, from an unchanged checkout."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from synthetic_images import write_cifar, write_mnist

from support.abi import runtime
from support.hetu_checkout import SCRIPTS

pytestmark = pytest.mark.full_hetu
gpu = pytest.mark.gpu

HETU_SOURCE = Path(os.environ.get("HETU_SRC", "").strip()).resolve()


@pytest.fixture
def run_script(get_checkout):
    return get_checkout("149095d").check_output


def test_every_gpu_operator_that_hetu_calls_is_exported():
    text = "".join(
        path.read_text() for path in (HETU_SOURCE / "python/hetu/gpu_links").glob("*.py")
    )
    names = set(re.findall(r"_LIB\.(\w+)", text))
    assert len(names) > 90
    assert [name for name in names if not hasattr(runtime, name)] == []


def parse_numbers_after(label, output):
    """Another rank's output can follow a number on the same line."""
    return [float(match) for match in re.findall(rf"{label} \[?(nan|inf|[-+.e\d]*\d)", output)]


@pytest.mark.parametrize(
    ("model", "optimizer", "device"),
    [
        pytest.param("mlp", "sgd", 0, marks=gpu),
        pytest.param("lenet", "adam", 0, marks=gpu),
        pytest.param("resnet18", "momentum", 0, marks=gpu),
        ("lenet", "nesterov", -1),
    ],
)
def test_example_trains(run_script, tmp_path, model, optimizer, device):
    write_mnist(tmp_path, 6144)
    write_cifar(tmp_path, 384)
    options = f"--model {model} --dataset {'MNIST' if model == 'lenet' else 'CIFAR10'} --validate"
    learning_rate = 0.001 if optimizer == "adam" else 0.02
    options += f" --opt {optimizer} --learning-rate {learning_rate} --gpu {device} --num-epochs 3"
    output = run_script(
        SCRIPTS / "run_example.py", HETU_SOURCE / "examples/cnn/main.py", *options.split()
    )
    losses = parse_numbers_after("Train loss =", output)
    assert len(losses) == 4 and losses[-1] < losses[0] / 2
    assert parse_numbers_after("Validation loss =", output)[-1] < losses[0]


@gpu
def test_data_parallel_replicas_stay_bit_identical(run_script, tmp_path):
    run_script(SCRIPTS / "train_replicas.py", HETU_SOURCE / "examples/cnn", rank_count=2)
    first, second = (np.load(tmp_path / f"rank{rank}.npz") for rank in range(2))
    assert first["parameters"].tobytes() == second["parameters"].tobytes()
    assert first["losses"][0] != second["losses"][0]
    assert first["losses"][-1] < first["losses"][0]


PARALLEL_EXAMPLES = HETU_SOURCE / "examples/runner/parallel"


@gpu
def test_pipeline_example_matches_a_single_device(run_script, tmp_path):
    write_mnist(tmp_path, 4000)
    example = [PARALLEL_EXAMPLES / "simple_pipeline_mlp.py", "--epochs", 3, "--batch-size", 1000]
    example += ["--learning-rate", 0.02]
    expected = parse_numbers_after(
        "loss:", run_script(SCRIPTS / "run_single_device.py", "gpu", *example)
    )
    assert len(expected) == 3 and expected[-1] < 0.99 * expected[0]
    losses = parse_numbers_after(
        "loss:", run_script(SCRIPTS / "run_example.py", *example, rank_count=8)
    )
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


@gpu
def test_model_parallel_splits_reproduce_the_base_losses(run_script, tmp_path):
    write_mnist(tmp_path, 40_000)
    # The script's ranks write to this directory while rank 0 may still be creating it.
    (tmp_path / "std").mkdir()
    options = ["--steps", 4, "--learning-rate", 0.01]
    base = parse_numbers_after(
        "loss:",
        run_script(PARALLEL_EXAMPLES / "test_model_mlp_base.py", "--save", *options, rank_count=3),
    )
    assert len(base) == 4 and base[-1] < 0.99 * base[0]
    for split in "left", "right", "middle":
        output = run_script(
            PARALLEL_EXAMPLES / "test_model_mlp.py", "--split", split, *options, rank_count=4
        )
        np.testing.assert_allclose(
            parse_numbers_after("loss:", output), base, rtol=1e-5, err_msg=split
        )
