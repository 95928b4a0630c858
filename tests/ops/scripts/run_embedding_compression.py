"""Runs Hetu's run_compressed.py on a small synthetic data set, written to the working directory.

The first argument is the tool's directory; the others are passed to it.
"""

import runpy
import sys
from pathlib import Path

import numpy as np

FIELD_SIZES = [600, 400, 300]
DENSE_COUNT = 2
SAMPLE_COUNTS = {"train": 2048, "val": 256, "test": 256}


def write_dataset():
    """Only the ids predict the label, so the loss falls only if the embeddings work."""
    rng = np.random.default_rng(0)
    field_starts = np.cumsum([0, *FIELD_SIZES], dtype=np.int32)
    field_starts.tofile("kaggle_processed_count.bin")
    id_scores = rng.normal(size=field_starts[-1])
    for phase, sample_count in SAMPLE_COUNTS.items():
        ranks = rng.zipf(1.3, (sample_count, len(FIELD_SIZES)))
        ids = (ranks % FIELD_SIZES + field_starts[:-1]).astype(np.int32)
        scores = id_scores[ids].sum(axis=1)
        arrays = {
            "dense": rng.random((sample_count, DENSE_COUNT), np.float32),
            "sparse": ids,
            "label": (scores > np.median(scores)).astype(np.int32),
        }
        for key, array in arrays.items():
            array.tofile(f"kaggle_processed_{phase}_{key}.bin")


def main():
    tool_directory = Path(sys.argv[1])
    sys.path.insert(0, str(tool_directory))
    from models import load_data

    class SyntheticDataset(load_data.CTRDataset):
        num_dense = DENSE_COUNT
        num_sparse = len(FIELD_SIZES)
        num_embed = sum(FIELD_SIZES)
        num_embed_separate = FIELD_SIZES

    # The tool's own data sets have fixed tables of millions of rows.
    load_data.get_dataset = lambda name: SyntheticDataset
    write_dataset()
    script = str(tool_directory / "run_compressed.py")
    sys.argv = [script, "--data_path=.", "--log_dir=logs", "--save_dir=checkpoints", *sys.argv[2:]]
    runpy.run_path(script, run_name="__main__")


main()
