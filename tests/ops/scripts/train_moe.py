"""Trains the models of 6a501c9's MoE examples on one batch per rank; each rank has its experts.

The examples' main programs assume eight ranks, and format their losses in a way that numpy 2.4
rejects, so only their model functions are used.
"""

import argparse
import importlib

import numpy as np
from training import add_example_path, hash_parameters, report_result, run_steps

import hetu as ht

#: For each gate, the example's module and the number of experts that each token is sent to.
GATES = {
    "top1": ("test_moe_top", 1),
    "top2": ("test_moe_top", 2),
    "hash": ("test_moe_hash", 1),
    "ktop1": ("test_moe_ktop1", 2),
    "sam": ("test_moe_sam", 1),
}


def train_model(gate, options, rank, rank_count):
    module_name, options.k = GATES[gate]
    options.top, options.num_local_gpus = options.k, rank_count
    example = importlib.import_module(module_name)
    example.device_id, example.num_gpus = rank, rank_count
    rng = np.random.default_rng(rank)
    token_count = options.batch_size * options.num_tokens
    values = [rng.normal(size=(options.batch_size, options.num_tokens, options.model_dim))]
    if gate == "hash":
        values.append(np.eye(options.model_dim)[rng.integers(0, 4, token_count)])
        values.append(rng.integers(0, rank_count * options.num_local_experts, (token_count, 1)))
    else:
        values.append(rng.integers(0, options.num_tokens, options.batch_size))
    device = ht.gpu(rank)
    feed = {ht.Variable("input", trainable=False): ht.array(value, device) for value in values}
    loss, _ = example.moe(options, *feed)
    optimizer = ht.optim.SGDOptimizer(options.learning_rate)
    nodes = [loss, optimizer.minimize(loss)]
    executor = ht.Executor(nodes, ctx=device, comm_mode="AllReduce", seed=1)
    losses = run_steps(executor, feed, options.step_count)
    replicated = [node for node in optimizer.params if "expert" not in node.name]
    report_result(f"{gate}-{rank}", losses=losses, digest=hash_parameters(executor, replicated))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gates", nargs="+", choices=GATES)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--num-tokens", type=int, default=8)
    parser.add_argument("--model-dim", type=int, default=16)
    parser.add_argument("--hidden-size", type=int, default=32)
    parser.add_argument("--num-local-experts", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=0.1)
    parser.add_argument("--step-count", type=int, default=12)
    options = parser.parse_args()
    add_example_path("moe")
    communicator = ht.wrapped_mpi_nccl_init()
    for gate in options.gates:
        train_model(gate, options, communicator.rank, communicator.nrank)


if __name__ == "__main__":
    main()
