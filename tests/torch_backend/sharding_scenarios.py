"""Models that are split across the ranks, each compared with a single-process run."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training_reference import INPUT_WIDTH, STEPS, assert_same_parameters, create_optimizer


def create_fsdp(context, replica_count=None, seed=0):
    """Returns a model under FSDP2, or under HSDP if there is a `replica_count`."""
    if replica_count:
        shape, names = (replica_count, context.size // replica_count), ("replicate", "shard")
    else:
        shape, names = (context.size,), ("shard",)
    mesh = init_device_mesh(context.device, shape, mesh_dim_names=names)
    model = context.create_model(seed)
    for layer in list(model)[::2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def create_tensor_parallel(context):
    """Returns a model whose forward pass has a reduce-scatter, an all-gather and an all-reduce."""
    plan = {
        "0": ColwiseParallel(),
        "2": RowwiseParallel(output_layouts=Shard(0)),
        "4": ColwiseParallel(input_layouts=Shard(0)),
        "6": RowwiseParallel(),
    }
    mesh = init_device_mesh(context.device, (context.size,))
    return parallelize_module(context.create_model(seed=context.rank), mesh, plan)


def check_fsdp(context):
    model = context.train(create_fsdp(context), [context.rank])
    assert_same_parameters(model, context.train_reference())


def check_hsdp(context):
    model = context.train(create_fsdp(context, replica_count=2), [context.rank])
    assert_same_parameters(model, context.train_reference())


def check_tensor_parallelism(context):
    model = context.train(create_tensor_parallel(context), [0])
    assert_same_parameters(model, context.train(context.create_model(), [0]))


def check_pipelining(context):
    def create_stages():
        torch.manual_seed(0)
        layers = [nn.Linear(INPUT_WIDTH, INPUT_WIDTH) for _ in range(context.size)]
        return nn.Sequential(*layers).to(context.device)

    def compute_loss(model, step, rank):
        inputs, targets = context.create_batch(step, rank, INPUT_WIDTH)
        return nn.functional.mse_loss(model(inputs), targets)

    reference = context.train(create_stages(), [0], compute_loss=compute_loss)
    for schedule_class in [ScheduleGPipe, Schedule1F1B]:
        layer = create_stages()[context.rank]
        stage = PipelineStage(layer, context.rank, context.size, layer.weight.device)
        schedule = schedule_class(stage, n_microbatches=8, loss_fn=nn.functional.mse_loss)
        optimizer = create_optimizer(layer)
        for step in STEPS:
            inputs, targets = context.create_batch(step, 0, INPUT_WIDTH)
            optimizer.zero_grad()
            schedule.step(*[inputs] * stage.is_first, target=targets if stage.is_last else None)
            optimizer.step()
        assert_same_parameters(layer, reference[context.rank])


def check_checkpoints(context):
    """Saves under FSDP2 after two steps. Resumes under HSDP, with other shards."""

    def get_state(model, optimizer):
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))

    reference = context.train_reference()
    model = create_fsdp(context)
    optimizer = create_optimizer(model)
    context.train(model, [context.rank], STEPS[:2], optimizer)
    paths = [context.directory / name for name in ["blocking", "default_group", "own_group"]]
    dcp.save(get_state(model, optimizer), checkpoint_id=paths[0])
    dcp.async_save(get_state(model, optimizer), checkpoint_id=paths[1]).result()
    # A group of its own lets the background thread communicate while the training continues.
    group = dist.new_group()
    future = dcp.async_save(
        get_state(model, optimizer), checkpoint_id=paths[2], process_group=group
    )
    context.train(model, [context.rank], STEPS[2:], optimizer)
    future.result()
    assert_same_parameters(model, reference)

    model = create_fsdp(context, replica_count=2, seed=1)
    optimizer = create_optimizer(model)
    for path in paths:
        state = get_state(model, optimizer)
        dcp.load(state, checkpoint_id=path)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        context.train(model, [context.rank], STEPS[2:], optimizer)
        assert_same_parameters(model, reference)


SCENARIOS = [check_fsdp, check_hsdp, check_tensor_parallelism, check_pipelining, check_checkpoints]
