"""A training step that is captured in a CUDA graph, compared with a single-process run."""

import torch
import torch.distributed as dist
from torch import nn
from training_reference import STEPS, assert_same_parameters, create_optimizer


def check_captured_step(context):
    """Replays all-reduces with and without `async_op`, and with eager calls between replays."""
    model = context.create_model()
    optimizer = create_optimizer(model)
    inputs, targets = context.create_batch(STEPS[0], context.rank)

    def run_step():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        dist.all_reduce(gradients[0], dist.ReduceOp.AVG)
        works = [dist.all_reduce(part, dist.ReduceOp.AVG, async_op=True) for part in gradients[1:]]
        for work in works:
            work.wait()
        optimizer.step()

    # The first step is the warm-up, which PyTorch requires on a side stream.
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        run_step()
    torch.cuda.current_stream().wait_stream(side_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_step()

    for step in STEPS[1:]:
        new_inputs, new_targets = context.create_batch(step, context.rank)
        inputs.copy_(new_inputs)
        targets.copy_(new_targets)
        graph.replay()
        step_sum = torch.full((1,), step, device=context.device)
        dist.all_reduce(step_sum)
        assert step_sum.item() == step * context.size
    assert_same_parameters(model, context.train_reference())


SCENARIOS = [check_captured_step]
