"""Embedding tables with int32 ids, and the optimizers of ABI version 6."""

from collections.abc import Iterator
from functools import partial

import torch

from operator_timing import Case, OperatorCall, create_random

create_call = partial(OperatorCall, version=6)
LEARNING_RATE, BETAS, EPSILON, WEIGHT_DECAY = 1e-3, (0.9, 0.99), 1e-8, 0.01


def get_cases(rows: int, width: int) -> Iterator[Case]:
    yield from get_embedding_cases(rows, width)
    yield from get_optimizer_cases(rows, width)


def get_embedding_cases(rows: int, width: int) -> Iterator[Case]:
    table, values = create_random(rows, width), create_random(rows, width)
    ids, size = torch.randperm(rows, device="cuda"), table.nbytes
    byte_table, byte_rows = (table * 255).byte(), values.byte()
    call = create_call("DLGpuEmbeddingLookUp", byte_table, ids.int(), byte_rows)
    yield "uint8 embedding", call, partial(torch.embedding, byte_table, ids)
    call = create_call("DLGpuAssignWithIndexedSlices", table, ids.int(), values)
    yield "assign rows", call, partial(table.index_copy_, 0, ids, values)
    repeated_ids = (create_random(rows) ** 4 * (rows - 1)).long()
    traffic_bytes = size + 2 * size // rows * len(repeated_ids.unique())
    call = create_call(
        "IndexedSlicesOneSideAdd", repeated_ids.int(), values, table, traffic_bytes=traffic_bytes
    )
    yield "add rows, skewed ids", call, partial(table.index_add_, 0, repeated_ids, values)


def get_optimizer_cases(rows: int, width: int) -> Iterator[Case]:
    parameter, gradient, output, m, v, max_v = (create_random(rows, width) for _ in range(6))
    powers, size = create_random(2) / 2, parameter.nbytes
    ids, steps = torch.randperm(rows, device="cuda"), [create_random() + 1]
    settings = {"lr": LEARNING_RATE, "beta1": BETAS[0], "beta2": BETAS[1], "eps": EPSILON}
    state = [parameter], [gradient], [m], [v]
    run_adamw = partial(torch._fused_adamw_, *state, **settings, maximize=False)
    arrays, constants = (parameter, gradient, m, v), (LEARNING_RATE, *BETAS, powers, EPSILON)

    call = create_call(
        "AdamWOptimizerUpdate", *arrays, *constants, WEIGHT_DECAY, traffic_bytes=7 * size
    )
    baseline = partial(run_adamw, [], steps, weight_decay=WEIGHT_DECAY, amsgrad=False)
    yield "AdamW step", call, baseline
    call = create_call("AdamOptimizerUpdate", *arrays, max_v, *constants, traffic_bytes=9 * size)
    yield "AMSGrad step", call, partial(run_adamw, [max_v], steps, weight_decay=0, amsgrad=True)

    def run_lamb() -> None:
        m.lerp_(gradient, 1 - BETAS[0])
        v.mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
        direction = m / v.sqrt().add_(EPSILON)
        trust_ratio = parameter.norm() / direction.norm()
        direction.add_(parameter, alpha=WEIGHT_DECAY)
        parameter.addcmul_(direction, trust_ratio, value=-LEARNING_RATE)

    # The norms need a first pass of 6 arrays, and the step a second pass of 4.
    call = create_call(
        "LambOptimizerUpdate", *arrays, *constants, WEIGHT_DECAY, traffic_bytes=10 * size
    )
    yield "LAMB step", call, run_lamb

    def run_adam_on_slices() -> None:
        m_rows = m[ids].lerp_(gradient, 1 - BETAS[0])
        v_rows = v[ids].mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
        m.index_copy_(0, ids, m_rows)
        v.index_copy_(0, ids, v_rows)
        torch.addcdiv(parameter, m_rows, v_rows.sqrt_().add_(EPSILON), value=-LEARNING_RATE)

    slices = ids.int(), gradient, parameter, output, LEARNING_RATE, m, v, None
    call = create_call(
        "DLGpuAdamUpdateIndexedSlices", *slices, *BETAS, powers, EPSILON, traffic_bytes=7 * size
    )
    yield "Adam step on slices", call, run_adam_on_slices
