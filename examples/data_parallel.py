"""Trains a small network on numpy, each rank on its shard of the batch.

hetu-runtime run -n 4 python examples/data_parallel.py

Any number of ranks gives the same weights as one, up to rounding.
"""

from __future__ import annotations

import argparse

import numpy as np

import hetu_runtime
from hetu_runtime.distributed import init_process_group

SAMPLE_COUNT, INPUT_SIZE, HIDDEN_SIZE, LEARNING_RATE = 600, 16, 32, 0.1


def main(output_path: str | None) -> None:
    comm = init_process_group()
    random = np.random.default_rng(0)
    inputs = random.normal(size=(SAMPLE_COUNT, INPUT_SIZE))
    targets = np.tanh(inputs @ random.normal(0, 0.3, (INPUT_SIZE, 1)))
    inputs, targets = inputs[comm.rank :: comm.size], targets[comm.rank :: comm.size]
    weights = [
        random.normal(0, 0.2, shape) for shape in [(INPUT_SIZE, HIDDEN_SIZE), (HIDDEN_SIZE, 1)]
    ]
    # The other ranks read and write these arrays in place.
    gradients = [hetu_runtime.empty(weight.shape) for weight in weights]
    loss = hetu_runtime.empty(())

    for step in range(201):
        hidden = np.tanh(inputs @ weights[0])
        error = hidden @ weights[1] - targets
        loss[...] = (error**2).sum() / SAMPLE_COUNT
        gradients[0][...] = inputs.T @ (error @ weights[1].T * (1 - hidden**2)) * 2 / SAMPLE_COUNT
        gradients[1][...] = hidden.T @ error * 2 / SAMPLE_COUNT
        comm.all_reduce([*gradients, loss], [*gradients, loss])
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= LEARNING_RATE * gradient
        if comm.rank == 0 and step % 50 == 0:
            print(f"step {step} loss {loss:.5f}")
    if comm.rank == 0 and output_path:
        np.save(output_path, np.concatenate([weight.ravel() for weight in weights]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", help="file for the final weights")
    main(parser.parse_args().save)
