"""Trains the Criteo Wide&Deep of 6a501c9's examples, whose table is in host memory."""

import argparse
import importlib

import numpy as np
from training import add_example_path, report_result, run_steps

import hetu as ht

#: A constant in the example, for a table of 17 GB.
EXAMPLE_ROW_COUNT = 33_762_577


def load_model_function(row_count):
    """Returns the example's function, with `row_count` for its table's constant row count."""
    add_example_path("ctr/models")
    function = importlib.reload(importlib.import_module("wdl_criteo")).wdl_criteo
    constants = list(function.__code__.co_consts)
    constants[constants.index(EXAMPLE_ROW_COUNT)] = row_count
    function.__code__ = function.__code__.replace(co_consts=tuple(constants))
    return function


def create_executor(row_count, batch_size, batch_count):
    """Returns an executor that cycles through `batch_count` batches."""
    rng = np.random.default_rng(0)
    # With the example's small weights and learning rate, only large features train quickly.
    dense = rng.normal(0, 200, (batch_count * batch_size, 13))
    labels = dense[:, :1] > 0
    ids = rng.integers(0, row_count, (len(dense), 26))
    inputs = (ht.dataloader_op([[data, batch_size, "default"]]) for data in (dense, ids, labels))
    loss, _, _, step = load_model_function(row_count)(*inputs)
    return ht.Executor([loss, step], ctx=ht.gpu(0), seed=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row-count", type=int, default=EXAMPLE_ROW_COUNT)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--step-count", type=int, default=90)
    options = parser.parse_args()
    executor = create_executor(options.row_count, options.batch_size, batch_count=4)
    report_result("rank0", losses=run_steps(executor, {}, options.step_count))


if __name__ == "__main__":
    main()
