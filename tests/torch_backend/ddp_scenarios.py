"""DistributedDataParallel and its options, each compared with a single-process run."""

import gc

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from training_reference import (
    BATCH_SIZE,
    INPUT_WIDTH,
    OUTPUT_WIDTH,
    STEPS,
    assert_same_parameters,
    create_optimizer,
)


def create_ddp(context, bucket_cap_mb=0.2, **options):
    """Returns a model with several buckets, whose initial parameters DDP must broadcast."""
    model = context.create_model(seed=context.rank)
    return DistributedDataParallel(model, bucket_cap_mb=bucket_cap_mb, **options)


def check_bucket_options(context):
    reference = context.train_reference()
    for options in [{}, {"gradient_as_bucket_view": True}, {"static_graph": True}]:
        model = context.train(create_ddp(context, **options), [context.rank])
        assert_same_parameters(model, reference)


def check_communication_hooks(context):
    def average_copy(_, bucket):
        work = dist.all_reduce(bucket.buffer().clone(), async_op=True)
        return work.get_future().then(lambda future: future.value()[0] / context.size)

    reference = context.train_reference()
    for hook, tolerance in [
        (default_hooks.allreduce_hook, 1e-5),
        (average_copy, 1e-5),
        (default_hooks.fp16_compress_hook, 5e-4),
    ]:
        model = create_ddp(context)
        model.register_comm_hook(None, hook)
        assert_same_parameters(context.train(model, [context.rank]), reference, tolerance)


def check_no_sync(context):
    def accumulate_gradients(model, step, rank):
        with model.no_sync():
            (context.compute_loss(model, step, context.size + rank) / 2).backward()
        return context.compute_loss(model, step, rank) / 2

    model = context.train(create_ddp(context), [context.rank], compute_loss=accumulate_gradients)
    assert_same_parameters(model, context.train(context.create_model(), range(2 * context.size)))


class BranchingModel(nn.Module):
    def __init__(self, context):
        super().__init__()
        self.branches = nn.ModuleList(context.create_model(seed) for seed in range(3))

    def forward(self, inputs, branch_index):
        return self.branches[branch_index](inputs)


def check_unused_parameters(context):
    """Each rank uses one of the first two branches in a step, and none uses the third."""

    def compute_loss(model, step, rank):
        inputs, targets = context.create_batch(step, rank)
        return nn.functional.mse_loss(model(inputs, (step + rank) % 2), targets)

    model = DistributedDataParallel(BranchingModel(context), find_unused_parameters=True)
    reference = BranchingModel(context)
    context.train(model, [context.rank], compute_loss=compute_loss)
    context.train(reference, range(context.size), compute_loss=compute_loss)
    assert_same_parameters(model, reference)
    assert all(parameter.grad is None for parameter in model.module.branches[2].parameters())


def check_join(context):
    """Rank `r` has `r + 2` batches, and contributes zero gradients after them."""

    def compute_loss(model, step, rank):
        return context.compute_loss(model, step, rank) * (step < rank + 2)

    model = create_ddp(context)
    with model.join():
        context.train(model, [context.rank], range(context.rank + 2))
    reference = context.train_reference(steps=range(context.size + 1), compute_loss=compute_loss)
    assert_same_parameters(model, reference)


def check_sparse_gradients(context):
    def compute_loss(model, step, rank):
        inputs, targets = context.create_batch(step, rank)
        return nn.functional.mse_loss(model((inputs[:, 0] * 20).long() % 100), targets)

    def train(wrap_model, ranks):
        torch.manual_seed(0)
        embedding = nn.Embedding(100, INPUT_WIDTH, sparse=True).to(context.device)
        model = wrap_model(nn.Sequential(embedding, context.create_model()))
        context.train(model, ranks, STEPS, create_optimizer(model, momentum=0), compute_loss)
        assert embedding.weight.grad.is_sparse
        return model

    model = train(DistributedDataParallel, [context.rank])
    assert_same_parameters(model, train(lambda module: module, range(context.size)))


def check_forked_data_loader(context):
    """Each epoch forks new workers, so from the second one the buckets exist at the fork."""
    # A worker would abort if it collected the CUDA objects of earlier scenarios.
    gc.collect()
    generator = torch.Generator().manual_seed(0)
    row_count = 2 * BATCH_SIZE * context.size
    dataset = TensorDataset(
        torch.randn(row_count, INPUT_WIDTH, generator=generator),
        torch.randn(row_count, OUTPUT_WIDTH, generator=generator),
    )

    def train(model, loader):
        optimizer = create_optimizer(model)
        for _ in range(3):
            for inputs, targets in loader:
                optimizer.zero_grad()
                outputs = model(inputs.to(context.device))
                nn.functional.mse_loss(outputs, targets.to(context.device)).backward()
                optimizer.step()
        return model

    sampler = DistributedSampler(dataset, shuffle=False)
    loader = DataLoader(
        dataset, BATCH_SIZE, sampler=sampler, num_workers=1, multiprocessing_context="fork"
    )
    model = train(create_ddp(context, gradient_as_bucket_view=True), loader)
    reference = train(context.create_model(), DataLoader(dataset, BATCH_SIZE * context.size))
    assert_same_parameters(model, reference)


def check_zero_redundancy_optimizer(context):
    model = create_ddp(context)
    defaults = create_optimizer(model).defaults
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **defaults)
    context.train(model, [context.rank], optimizer=optimizer)
    assert_same_parameters(model, context.train_reference())


SCENARIOS = [
    check_bucket_options,
    check_communication_hooks,
    check_no_sync,
    check_unused_parameters,
    check_join,
    check_sparse_gradients,
    check_forked_data_loader,
    check_zero_redundancy_optimizer,
]
