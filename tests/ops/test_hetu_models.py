"""Models train on synthetic data, from unchanged checkouts of Hetu's later versions."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from synthetic_images import write_mnist

from support.hetu_checkout import SCRIPTS
from support.requirements import require_module

pytestmark = [pytest.mark.gpu, pytest.mark.full_hetu]

GPIPE_EXAMPLE = "examples/runner/parallel/gpipe.py"


@pytest.fixture
def checkout(get_checkout):
    return get_checkout("6a501c9")


def read_result(name="rank0"):
    return json.loads(Path(f"{name}.json").read_text())


def assert_loss_falls(losses, ratio):
    assert np.isfinite(losses).all() and np.mean(losses[-3:]) < ratio * losses[0], losses


def test_bert_base_trains(checkout):
    checkout.check_output(SCRIPTS / "train_bert.py", "--step-count", 40)
    assert_loss_falls(read_result()["losses"], 0.95)


def test_bert_base_matches_pytorch_without_dropout(checkout):
    require_module("torch")
    options = "--dropout", 0, "--step-count", 3, "--reference-device", "cuda"
    checkout.check_output(SCRIPTS / "train_bert.py", *options)
    result = read_result()
    # Equal losses show equal updates only if the updates change the loss.
    assert np.ptp(result["reference_losses"]) > 0.05, result
    np.testing.assert_allclose(result["losses"], result["reference_losses"], rtol=1e-4)


def test_bert_replicas_stay_bit_identical_under_heturun(checkout):
    require_module("yaml")
    options = "--layer-count 2 --hidden-size 48 --head-count 3 --vocabulary-size 100"
    options += " --sequence-length 32 --step-count 8 --learning-rate 3e-3"
    checkout.run_heturun(2, SCRIPTS / "train_bert.py", "--data-parallel", *options.split())
    first, second = read_result("rank0"), read_result("rank1")
    assert first["digest"] == second["digest"]
    assert first["losses"] != second["losses"]
    assert_loss_falls(first["losses"], 0.9)


def test_transformer_trains(checkout):
    checkout.check_output(SCRIPTS / "train_transformer.py", "--lr", 0.003)
    assert_loss_falls(read_result()["losses"], 0.95)


@pytest.mark.parametrize(
    "options", [["--row-count", 100_000], pytest.param([], marks=pytest.mark.slow)], ids=str
)
def test_wide_deep_trains(checkout, options):
    checkout.check_output(SCRIPTS / "train_wide_deep.py", *options)
    assert_loss_falls(read_result()["losses"], 0.9)


@pytest.mark.parametrize(
    ("gates", "rank_count"), [(["top1", "hash"], 2), (["top2"], 4), (["ktop1", "sam"], 2)], ids=str
)
def test_moe_trains_on_ranks_that_share_a_gpu(checkout, gates, rank_count):
    checkout.check_output(SCRIPTS / "train_moe.py", *gates, rank_count=rank_count)
    for gate in gates:
        results = [read_result(f"{gate}-{rank}") for rank in range(rank_count)]
        assert len({result["digest"] for result in results}) == 1, gate
        assert_loss_falls(np.mean([result["losses"] for result in results], 0), 0.95)


def test_gpipe_example_trains_on_ranks_that_share_a_gpu(get_checkout, tmp_path):
    """15209eb is the last commit whose Python can build a pipeline."""
    checkout = get_checkout("15209eb")
    write_mnist(tmp_path, 512)
    options = "--epochs", 4, "--batch-size", 32, "--micro-batches-num", 4, "--learning-rate", 0.04
    output = checkout.check_output(checkout.path / GPIPE_EXAMPLE, *options, rank_count=3)
    for label in "mean loss:", "EVAL LOSS: ":
        losses = list(map(float, re.findall(rf"{label} ([^\s,]+)", output)))
        assert len(losses) == 4
        assert_loss_falls(losses, 0.8)


@pytest.mark.parametrize(
    ("commit", "message"),
    [
        ("6a501c9", "'DeviceGroup' object has no attribute 'set_index'"),
        ("a1cb1bc", "KeyError: DataloaderOp"),
    ],
)
def test_later_gpipe_example_fails_in_hetu(get_checkout, tmp_path, commit, message):
    checkout = get_checkout(commit)
    write_mnist(tmp_path, 512)
    status, output = checkout.run_python(checkout.path / GPIPE_EXAMPLE, rank_count=4)
    assert status != 0 and message in output, output


def test_int32_embeddings_with_adam_match_numpy(get_checkout):
    get_checkout("a1cb1bc").check_output(SCRIPTS / "train_embedding.py")
    for result in map(read_result, ["gpu", "cpu"]):
        assert_loss_falls(result["losses"], 0.5)
        np.testing.assert_allclose(result["losses"], result["reference_losses"], rtol=1e-4)
