"""The rank programs of test_shared_buffers.py."""

import copy
import gc
import math
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from support import arena
from support.arena import MIB

WIDTH = 512
BATCH_SIZE = 2


def initialize_backend():
    """Returns the inodes of all ranks' arenas."""
    torch.set_num_threads(1)
    dist.init_process_group("hetu")
    inodes = [None] * dist.get_world_size()
    dist.all_gather_object(inodes, arena.get_arena_inode())
    return inodes


def is_shared(tensor):
    return arena.find_shared_mapping(tensor.data_ptr()) is not None


def get_full_tensor(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class Trainer:
    """Trains the model that `wrap` returns, and a copy of it on the batches of all ranks."""

    def __init__(self, wrap, width=WIDTH):
        torch.manual_seed(0)
        layers = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(3)]
        self.reference = nn.Sequential(*layers).double()
        self.model, self.width = wrap(copy.deepcopy(self.reference)), width
        self.byte_count = sum(parameter.nbytes for parameter in self.reference.parameters())

    def run_step(self, set_to_none=False):
        batches = torch.randn(dist.get_world_size(), BATCH_SIZE, self.width, dtype=torch.float64)
        for model, batch in [(self.model, batches[dist.get_rank()]), (self.reference, batches)]:
            model.zero_grad(set_to_none)
            model(batch).square().mean().backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= parameter.grad

    def check_gradients(self):
        pairs = zip(self.model.parameters(), self.reference.parameters(), strict=True)
        for parameter, expected in pairs:
            assert torch.allclose(get_full_tensor(parameter.grad), expected.grad, 1e-9, 1e-14)

    def run_checked_steps(self, step_count):
        for step in range(step_count):
            self.run_step(set_to_none=step % 3 == 2)
            self.check_gradients()

    def check_zero_copy(self, inodes):
        """A rank reduces its chunk of each buffer directly in its peers' memory."""
        size = dist.get_world_size()
        accessed_bytes = arena.measure_peer_access(inodes, self.run_step)
        assert accessed_bytes >= 0.9 * self.byte_count * (size - 1) / size, accessed_bytes
        self.check_gradients()


def wrap_with_ddp(**options):
    return lambda model: DistributedDataParallel(model, bucket_cap_mb=2, **options)


def check_ddp(inodes):
    committed_bytes = arena.get_committed_bytes()
    trainer = Trainer(wrap_with_ddp())
    trainer.check_zero_copy(inodes)
    trainer.run_checked_steps(12)
    assert trainer.model._has_rebuilt_buckets
    trainer.check_zero_copy(inodes)
    # The bucket of the first step has been returned.
    assert arena.get_committed_bytes() - committed_bytes < trainer.byte_count + MIB
    del trainer
    gc.collect()
    assert arena.get_committed_bytes() - committed_bytes < MIB

    for options in [{}, {"find_unused_parameters": True}, {"static_graph": True}]:
        trainer = Trainer(wrap_with_ddp(gradient_as_bucket_view=True, **options))
        trainer.run_checked_steps(6)
        assert all(is_shared(layer[0].weight.grad) for layer in trainer.model.module)
        trainer.check_zero_copy(inodes)

    wrap = wrap_with_ddp(gradient_as_bucket_view=True)
    trainer = Trainer(lambda model: torch.compile(wrap(model), backend="eager"))
    trainer.run_checked_steps(4)
    trainer.check_zero_copy(inodes)


def check_data_loader(inodes):
    trainer = Trainer(wrap_with_ddp(gradient_as_bucket_view=True), width=2 * WIDTH)
    trainer.run_checked_steps(2)
    gradients = [parameter.grad for parameter in trainer.model.parameters()]
    committed_bytes = arena.get_committed_bytes()

    def inspect_worker(_):
        anonymous_bytes = arena.get_anonymous_bytes(field="Anonymous:")
        checksums = [gradient.sum().item() for gradient in gradients]
        if torch.utils.data.get_worker_info().id:
            for gradient in gradients:
                gradient.fill_(torch.nan)
        return anonymous_bytes, checksums

    for _ in range(2):
        expected_checksums = [gradient.sum().item() for gradient in gradients]
        parent_bytes = arena.get_anonymous_bytes(field="Anonymous:")
        loader = DataLoader(range(5), num_workers=2, prefetch_factor=1, collate_fn=inspect_worker)
        for index, (worker_bytes, checksums) in enumerate(loader):
            # Worker 0 loads the even indices, the last of them after the parent's first steps.
            if index % 2 == 0:
                assert checksums == expected_checksums
                assert worker_bytes - parent_bytes < trainer.byte_count / 2
            trainer.check_gradients()
            trainer.run_step()
        trainer.check_zero_copy(inodes)
    assert arena.get_committed_bytes() - committed_bytes < MIB


def all_reduce_padded_bucket(_state, bucket):
    buffer = bucket.buffer()
    element_count = buffer.numel()
    buffer.resize_(math.ceil(math.sqrt(element_count)) ** 2)[element_count:] = 0
    future = dist.all_reduce(buffer.div_(dist.get_world_size()), async_op=True).get_future()
    return future.then(lambda _: buffer.resize_(element_count))


def check_hook_that_pads_buckets(inodes):
    trainer = Trainer(wrap_with_ddp(gradient_as_bucket_view=True))
    trainer.model.register_comm_hook(None, all_reduce_padded_bucket)
    trainer.run_checked_steps(3)
    trainer.check_zero_copy(inodes)


def check_unaffected_reducers():
    def check_private_buckets(**options):
        trainer = Trainer(wrap_with_ddp(gradient_as_bucket_view=True, **options))
        trainer.run_checked_steps(3)
        assert type(trainer.model.reducer) is torch._C._distributed_c10d.Reducer
        assert not any(is_shared(parameter.grad) for parameter in trainer.model.parameters())

    assert "DDP_DISABLE_COMM_MEM" not in os.environ
    check_private_buckets(process_group=dist.new_group(backend="gloo"))
    os.environ["DDP_DISABLE_COMM_MEM"] = "1"
    check_private_buckets()


def train_with_ddp():
    inodes = initialize_backend()
    check_ddp(inodes)
    check_data_loader(inodes)
    check_hook_that_pads_buckets(inodes)
    check_unaffected_reducers()
    dist.destroy_process_group()


def train_with_fsdp():
    inodes, size = initialize_backend(), dist.get_world_size()
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def create_trainer(mesh):
        def wrap(model):
            for module in [*model, model]:
                fully_shard(module, mesh=mesh)
            return model

        return Trainer(wrap)

    def list_gradients(trainer):
        return [layer[0].weight.grad.to_local() for layer in trainer.model]

    trainer = create_trainer(init_device_mesh("cpu", (size,)))
    trainer.run_checked_steps(6)
    gradients, committed_bytes = list_gradients(trainer), arena.get_committed_bytes()
    assert all(map(is_shared, gradients))
    expected = [gradient.clone() for gradient in gradients]

    def check_child():
        assert all(map(torch.equal, gradients, expected))

    with arena.fork_paused_child(check_child):
        trainer.run_checked_steps(3)
    gradients.clear()
    trainer.run_checked_steps(6)
    assert arena.get_committed_bytes() - committed_bytes < trainer.byte_count
    # The layers reuse their buffers, so only the size of one layer is certain.
    accessed_bytes = arena.measure_peer_access(inodes, trainer.run_step)
    assert accessed_bytes >= trainer.byte_count / len(trainer.model) / size

    dimension_names = ("replicate", "shard")
    trainer = create_trainer(
        init_device_mesh("cpu", (2, size // 2), mesh_dim_names=dimension_names)
    )
    trainer.run_checked_steps(3)
    assert size == 2 or all(map(is_shared, list_gradients(trainer)))

    trainer = create_trainer(DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu"))
    trainer.run_checked_steps(1)
    assert not any(map(is_shared, list_gradients(trainer)))
    dist.destroy_process_group()


def train_on_gpu():
    initialize_backend()
    committed_bytes = arena.get_committed_bytes()
    model = DistributedDataParallel(nn.Linear(4096, 4096).cuda(), gradient_as_bucket_view=True)
    for _ in range(3):
        model.zero_grad()
        model(torch.full((1, 4096), float(dist.get_rank()), device="cuda")).sum().backward()
        assert (model.module.weight.grad == (dist.get_world_size() - 1) / 2).all()
    assert type(model.reducer) is torch._C._distributed_c10d.Reducer
    assert arena.get_committed_bytes() - committed_bytes < model.module.weight.nbytes
    dist.destroy_process_group()
