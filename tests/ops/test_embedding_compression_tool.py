"""Hetu's tools/EmbeddingMemoryCompression, from an unmodified checkout, on synthetic data."""

import re

import pytest

from support.hetu_checkout import SCRIPTS

pytestmark = [pytest.mark.gpu, pytest.mark.full_hetu]

OPTIONS = "--model wdl --opt adam --lr 0.01 --nepoch 2 --num_test_every_epoch 2 --bs 64"


@pytest.mark.parametrize("method", ["hash", "robe", "quantize", "alpt"])
def test_compression_method_trains(get_checkout, method):
    pytest.importorskip("sklearn")
    pytest.importorskip("pandas")
    checkout = get_checkout("a1cb1bc")
    output = checkout.check_output(
        SCRIPTS / "run_embedding_compression.py",
        checkout.path / "tools/EmbeddingMemoryCompression",
        *OPTIONS.split(),
        f"--method={method}",
    )
    losses = [float(loss) for loss in re.findall(r"avg_train_loss: ([^,]+)", output)]
    assert len(losses) == 4 and losses[-1] < 0.7 * losses[0]
    assert float(re.findall(r"test_auc: ([^,\s]+)", output)[-1]) > 0.8
