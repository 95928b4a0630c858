"""Writes synthetic data sets in the formats that Hetu's examples load."""

import gzip
import pickle

import numpy as np


def generate_images(count, pixels):
    """Returns noisy copies of 10 binary patterns, and the index of each copy's pattern."""
    rng = np.random.default_rng(0)
    patterns, labels = rng.integers(0, 2, (10, pixels), np.uint8), rng.integers(0, 10, count)
    return patterns[labels] & rng.integers(0, 2, (count, pixels), np.uint8), labels


def write_mnist(directory, count):
    with gzip.open(directory / "mnist.pkl.gz", "wb", compresslevel=0) as file:
        pickle.dump(
            [generate_images(count, 784), generate_images(384, 784), generate_images(1, 784)], file
        )


def write_cifar(directory, count):
    directory /= "CIFAR_10/cifar-10-batches-py"
    directory.mkdir(parents=True)
    pixels, labels = generate_images(count, 3072)
    for name in [f"data_batch_{batch_number}" for batch_number in range(1, 6)] + ["test_batch"]:
        (directory / name).write_bytes(pickle.dumps({"data": pixels, "labels": labels.tolist()}))
