"""torch.compile with the compiler in TEST_COMPILER, compared with an eager single-process run."""

import dataclasses
import os

import torch
import torch.distributed as dist
from ddp_scenarios import create_ddp
from sharding_scenarios import create_tensor_parallel
from training_reference import STEPS, assert_same_parameters

COMPILER = os.environ["TEST_COMPILER"]


def check_compiled_ddp(context):
    # Dynamo splits the graph at DDP's buckets, which must have at least 1 MiB.
    context = dataclasses.replace(context, hidden_width=512)
    model = torch.compile(create_ddp(context, bucket_cap_mb=1), backend=COMPILER)
    assert_same_parameters(context.train(model, [context.rank]), context.train_reference())
    # DDP calls the backend's Python methods while Dynamo intercepts frames.
    traced_codes = [reference() for reference in torch._dynamo.convert_frame.input_codes.seen]
    paths = {code.co_filename for code in traced_codes if code}
    assert paths and not any("hetu_runtime" in path for path in paths), paths


def check_compiled_tensor_parallelism(context):
    model = torch.compile(create_tensor_parallel(context), backend=COMPILER, fullgraph=True)
    assert_same_parameters(context.train(model, [0]), context.train(context.create_model(), [0]))


def check_compiled_all_reduce(context):
    @torch.compile(backend=COMPILER, fullgraph=True)
    def sum_squares(inputs):
        squares = inputs * inputs
        dist.all_reduce(squares)
        return squares + 1

    for step in STEPS:
        inputs = [context.create_batch(step, rank)[0] for rank in range(context.size)]
        expected = torch.stack(inputs).square().sum(0) + 1
        torch.testing.assert_close(sum_squares(inputs[context.rank]), expected)


SCENARIOS = [check_compiled_ddp, check_compiled_tensor_parallelism, check_compiled_all_reduce]
