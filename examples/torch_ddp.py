"""Trains a model with DistributedDataParallel on the backend "hetu".

    torchrun --nproc-per-node 2 examples/torch_ddp.py

It uses the GPUs if there are any. Several ranks can share one.
"""

import os

import torch
import torch.distributed as dist

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)

dist.init_process_group("hetu")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1, device=device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(100):
    inputs = torch.randn(32, 16, device=device)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

weights = [torch.empty_like(model.module.weight) for _ in range(dist.get_world_size())]
dist.all_gather(weights, model.module.weight.detach())
assert loss < 1e-6 and all(torch.equal(other, weights[0]) for other in weights)
if dist.get_rank() == 0:
    print(f"{len(weights)} ranks agree on the weights; the loss on {device} is {loss:.1e}")
dist.destroy_process_group()
