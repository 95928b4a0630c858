"""The model, data and training loop that a distributed run shares with its single-process run."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.distributed.tensor import DTensor

#: DDP rebuilds its buckets in the second step, and reuses them from the third.
STEPS = range(5)
BATCH_SIZE = 16
INPUT_WIDTH, OUTPUT_WIDTH = 24, 11


@dataclass(frozen=True)
class Context:
    """The argument of each scenario. All ranks have the same `directory`."""

    rank: int
    size: int
    device: str
    directory: Path
    hidden_width: int = 256

    def create_model(self, seed=0):
        """Returns an MLP whose linear layers are "0", "2", "4" and "6"."""
        torch.manual_seed(seed)
        widths = [INPUT_WIDTH, *[self.hidden_width] * 3, OUTPUT_WIDTH]
        layers = []
        for input_width, output_width in itertools.pairwise(widths):
            layers += [nn.Linear(input_width, output_width), nn.Tanh()]
        return nn.Sequential(*layers[:-1]).to(self.device)

    def create_batch(self, step, rank, output_width=OUTPUT_WIDTH):
        """Returns the inputs and the targets of `rank` in `step`."""
        generator = torch.Generator().manual_seed(1000 * step + rank)
        inputs = torch.randn(BATCH_SIZE, INPUT_WIDTH, generator=generator)
        targets = torch.randn(BATCH_SIZE, output_width, generator=generator)
        return inputs.to(self.device), targets.to(self.device)

    def compute_loss(self, model, step, rank):
        inputs, targets = self.create_batch(step, rank)
        return nn.functional.mse_loss(model(inputs), targets)

    def train(self, model, ranks, steps=STEPS, optimizer=None, compute_loss=None):
        """Minimizes the mean loss over the batches of `ranks`, and returns `model`."""
        optimizer = optimizer or create_optimizer(model)
        compute_loss = compute_loss or self.compute_loss
        for step in steps:
            optimizer.zero_grad()
            (sum(compute_loss(model, step, rank) for rank in ranks) / len(ranks)).backward()
            optimizer.step()
        return model

    def train_reference(self, **options):
        """Returns the model that one process trains on the batches of all ranks."""
        return self.train(self.create_model(), range(self.size), **options)


def create_optimizer(model, momentum=0.5):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=momentum)


def assert_same_parameters(model, reference, tolerance=1e-5):
    """Compares all parameters. This is a collective if `model` is sharded."""
    for (name, actual), expected in zip(
        model.named_parameters(), reference.parameters(), strict=True
    ):
        torch.testing.assert_close(
            actual.full_tensor() if isinstance(actual, DTensor) else actual,
            expected,
            rtol=0,
            atol=tolerance,
            msg=lambda message, name=name: f"parameter {name}: {message}",
        )
