"""Failures reach a torch.distributed program as PyTorch's exceptions, with the library's report."""

import os
import signal
import threading
from datetime import timedelta

import pytest

from support.job import Job, run_job
from support.pytorch import parametrize_torch_versions
from support.ranks import print_line

pytestmark = parametrize_torch_versions
SHORT_TIMEOUT = timedelta(seconds=0.5)


def init_backend():
    import torch
    import torch.distributed as dist

    dist.init_process_group("hetu")
    return torch, dist


def check_mismatch(torch, dist, rank):
    import hetu_runtime

    group, tensor = dist.new_group(), torch.ones(2 + (rank == 1))
    report = "different calls: ranks 0, 2.* called all_reduce.*; rank 1.* called all_reduce"
    with pytest.raises(dist.DistBackendError, match=report) as caught:
        dist.all_reduce(tensor, group=group)
    assert isinstance(caught.value, hetu_runtime.CommError)
    assert tensor.sum() == len(tensor)
    dist.destroy_process_group(group)


def check_list_mismatch(torch, dist, rank):
    group, tensor = dist.new_group(), torch.ones(100_000 + (rank == 1))
    outputs = [torch.zeros_like(tensor) for _ in range(3)]
    report = r"ranks 0, 2.* called all_gather\(100000 x .*; rank 1.* called all_gather\(100001 x"
    with pytest.raises(dist.DistBackendError, match=report):
        dist.all_gather(outputs, tensor, group)
    assert not any(output.any() for output in outputs)
    dist.destroy_process_group(group)


def check_timeout(torch, dist, rank):
    group = dist.new_group()
    if rank != 2:
        group.set_timeout(SHORT_TIMEOUT)
        work = dist.all_gather([torch.ones(1)] * 3, torch.ones(1), group, async_op=True)
        report = "the timeout expired: .* for rank 2"
        with pytest.raises(RuntimeError, match=report):
            work.get_future().wait()
        assert work.is_completed()
        with pytest.raises(dist.DistBackendError, match=report):
            work.wait()


def check_timeout_argument(torch, dist, rank):
    dist.barrier()
    group = dist.new_group([0, 2], timeout=timedelta(seconds=3))
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"for rank 1 \(rank 2 of the job\)"):
            dist.barrier(group)


def check_wait_timeout(torch, dist, rank):
    tensor = torch.tensor(rank)
    if rank == 0:
        work = dist.irecv(tensor, 1)
        with pytest.raises(dist.DistBackendError, match=r"still pending after timeout=0.5 s"):
            work.wait(SHORT_TIMEOUT)
        assert not work.is_completed()
    dist.barrier()
    if rank == 0:
        assert work.wait() and tensor == 1
    elif rank == 1:
        dist.send(tensor, 0)


def check_barrier_timeouts(torch, dist, rank):
    monitored_group, timed_group = dist.new_group(), dist.new_group()
    report = "ranks 1, 2 failed to pass monitored_barrier in 0.5 s"
    late_report = "the timeout expired: .* for ranks 1, 2 in barrier"
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=report):
            dist.monitored_barrier(monitored_group, SHORT_TIMEOUT)
        with pytest.raises(dist.DistBackendError, match=late_report):
            options = dist.BarrierOptions()
            options.timeout, options.asyncOp = SHORT_TIMEOUT, False
            timed_group.barrier(options)
    dist.barrier()
    with pytest.raises(dist.DistBackendError, match=report):
        dist.monitored_barrier(monitored_group)
    with pytest.raises(dist.DistBackendError, match=late_report):
        dist.barrier(timed_group)


def check_abort(torch, dist, rank):
    group = dist.new_group()
    if rank == 0:
        threading.Timer(0.2, group.abort).start()
    with pytest.raises(dist.DistBackendError, match=r"rank 0.* has aborted"):
        dist.recv(torch.ones(1), (rank + 1) % 3, group)


def check_destroy_with_pending_calls(torch, dist, rank):
    group, tensor = dist.new_group(), torch.ones(1 << 20)
    dist.all_reduce(tensor, group=group, async_op=True)
    work = dist.irecv(torch.ones(1), (rank + 1) % 3, group)
    dist.destroy_process_group(group)
    assert (tensor == 3).all()
    with pytest.raises(dist.DistBackendError):
        work.wait()


def check_recoverable_failures(rank, size):
    torch, dist = init_backend()
    for check in (
        check_mismatch,
        check_list_mismatch,
        check_timeout,
        check_timeout_argument,
        check_wait_timeout,
        check_barrier_timeouts,
        check_abort,
        check_destroy_with_pending_calls,
    ):
        check(torch, dist, rank)
        dist.all_reduce(tensor := torch.ones(1))
        assert tensor == size
    dist.destroy_process_group()


def test_a_failed_group_reports_its_cause_and_the_others_keep_working(torch_version):
    output = run_job(check_recoverable_failures, 3, torch_version=torch_version)
    assert "was destroyed after a failure" in output


def train_until_killed(rank, size):
    torch, _ = init_backend()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    for step in range(4):
        loss = model(torch.ones(4)).sum()
        if (rank, step) == (1, 3):
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()


def test_ddp_names_the_rank_that_died(torch_version):
    with Job(train_until_killed, 2, torch_version=torch_version) as job:
        statuses = job.wait()
    assert statuses[0] == 1 and "rank 1 has died" in job.output, job.output


def interrupt_wait(rank, size):
    torch, dist = init_backend()
    if rank == 0:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            dist.recv(torch.ones(1), 1)
        return print_line("interrupted")
    with pytest.raises(dist.DistBackendError, match="rank 0"):
        dist.recv(torch.ones(1), 0)


def test_ctrl_c_ends_a_wait(torch_version):
    assert "interrupted" in run_job(interrupt_wait, 2, torch_version=torch_version)
