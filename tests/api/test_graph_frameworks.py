"""PyTorch's and CuPy's CUDA graphs, on a real GPU."""

import copy
import os
import signal
import time

import pytest

import hetu_runtime
from support import ranks
from support.job import Job, run_job
from support.layouts import parametrize_layouts
from support.requirements import skip_without_modules

REPLAY_COUNT = 1000
parametrize_cuda_layouts = parametrize_layouts("cuda_ipc", "nccl")


def train_with_graph(rank, size, async_op):
    import torch

    torch.manual_seed(0)
    comm, nn = ranks.create_group(), torch.nn
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1)).double().cuda()
    reference = copy.deepcopy(model)
    optimizer, reference_optimizer = (
        torch.optim.SGD(module.parameters(), lr=0.02) for module in (model, reference)
    )
    batches = torch.randn(REPLAY_COUNT + 3, size, 8, 16, dtype=torch.float64).cuda()
    inputs = torch.empty_like(batches[0, 0])

    def compute_loss(module, batch):
        return (module(batch) - batch.sum(-1, keepdim=True).sin()).square().mean()

    def run_step():
        optimizer.zero_grad()
        loss = compute_loss(model, inputs)
        loss.backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        request = comm.all_reduce(gradients, gradients, "avg", async_op=async_op)
        if request:
            request.wait_stream(torch.cuda.current_stream())
        optimizer.step()
        return loss.detach()

    warm_up_stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    warm_up_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up_stream):
        for batch in batches[:3]:
            inputs.copy_(batch[rank])
            run_step()
    torch.cuda.current_stream().wait_stream(warm_up_stream)
    with torch.cuda.graph(graph):
        loss = run_step()

    mean_losses = {}
    for step in range(3, len(batches)):
        inputs.copy_(batches[step, rank])
        graph.replay()
        if step % 7 == 0:
            mean_losses[step] = torch.empty_like(loss)
            comm.all_reduce(loss, mean_losses[step], "avg")
    comm.synchronize()

    for step, batch in enumerate(batches):
        reference_optimizer.zero_grad()
        reference_loss = compute_loss(reference, batch)
        reference_loss.backward()
        reference_optimizer.step()
        if step in mean_losses:
            torch.testing.assert_close(mean_losses[step], reference_loss.detach())
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@skip_without_modules("torch")
@pytest.mark.parametrize(("size", "async_op"), [(2, False), (2, True), (4, False)])
@parametrize_cuda_layouts
def test_replayed_training_step_matches_a_single_process(layout, size, async_op):
    # NCCL's kernels spin, so on one GPU each of their steps takes a time slice.
    run_job(train_with_graph, size, async_op, layout=layout, use_exec=True, timeout=500)


def replay_torch_views(rank, size):
    import torch

    comm, graph = ranks.create_group(), torch.cuda.CUDAGraph()
    matrix = torch.zeros(64, 64, dtype=torch.bfloat16, device="cuda")
    with torch.cuda.graph(graph):
        doubled = 2 * matrix
        comm.all_reduce(doubled[:, ::2], doubled[:, ::2])
        received = torch.empty_like(matrix)
        with comm.group():
            comm.send(doubled.T, (rank + 1) % size)
            comm.recv(received, (rank - 1) % size)
    for step in range(1, 10):
        matrix.fill_(step)
        graph.replay()
        assert (received[::2] == 2 * step * size).all() and (received[1::2] == 2 * step).all()


@skip_without_modules("torch")
@pytest.mark.parametrize("has_expandable_segments", [False, True])
@parametrize_cuda_layouts
def test_views_and_tensors_of_the_graph_pool_are_replayed(layout, has_expandable_segments):
    env = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{has_expandable_segments}"}
    run_job(replay_torch_views, 2, layout=layout, env=env, use_exec=True)


def replay_cupy_view(rank, size):
    import cupy

    comm, array = ranks.create_group(), cupy.zeros(100, cupy.float32)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        # CuPy's pool cannot grow during a capture, so this call also fills it.
        comm.all_reduce(array[::2], array[::2])
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        comm.all_reduce(array[::2], array[::2])
        time.sleep(0.3)  # the library's threads poll the earlier call during the capture
        graph = stream.end_capture()
        others = [cupy.full(50, 9, cupy.float32) for _ in range(10)]
        for step in range(1, 10):
            array.fill(step)
            graph.launch()
            assert array.tolist() == [step * size, step] * 50
        assert all((other == 9).all() for other in others)


@skip_without_modules("cupy")
@parametrize_cuda_layouts
def test_graph_keeps_the_staging_buffer_of_a_cupy_view(layout):
    run_job(replay_cupy_view, 2, layout=layout)


def kill_peer_during_replays(rank, size):
    import torch

    comm, graph = ranks.create_group(), torch.cuda.CUDAGraph()
    tensor = torch.zeros(1 << 16, device="cuda")
    with torch.cuda.graph(graph):
        comm.all_reduce(tensor, tensor)
    with pytest.raises(hetu_runtime.PeerError, match="rank 1"):
        for step in range(REPLAY_COUNT):
            tensor.fill_(step)
            graph.replay()
            if (rank, step) == (1, 50):
                os.kill(os.getpid(), signal.SIGKILL)
            assert tensor[-1].item() == step * size
    graph.replay()
    torch.cuda.synchronize()


@skip_without_modules("torch")
@parametrize_cuda_layouts
def test_peer_killed_during_replays_is_reported(layout):
    options = {"layout": layout, "launcher": "manual", "use_exec": True}
    with Job(kill_peer_during_replays, 3, **options) as job:
        assert job.wait() == [0, -signal.SIGKILL, 0], job.output
