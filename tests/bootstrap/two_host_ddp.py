"""A torchrun worker that trains with DDP, and compares the result with a single-process run."""

import copy
import os

import torch
import torch.distributed as dist

STEP_COUNT, BATCH_SIZE, WIDTH = 3, 4, 300


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def main():
    dist.init_process_group("hetu")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, 1)]
    model = torch.nn.Sequential(*layers).double()
    reference = copy.deepcopy(model)
    batches = torch.randn(STEP_COUNT, size, BATCH_SIZE, WIDTH, dtype=torch.float64)
    train(reference, batches)
    train(torch.nn.parallel.DistributedDataParallel(model), batches[:, rank])
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-12)

    across_hosts, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    tensor = torch.tensor([rank])
    dist.all_reduce(tensor, group=across_hosts)
    os.write(1, f"<{rank}/{size}={tensor.item()}>\n".encode())
    if rank % 2:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
