"""Failures and disagreements around the replays of a graph."""

import os
import signal
import time

import pytest
from graph_helpers import (
    Graph,
    assert_array_equals,
    capture_all_reduce,
    create_array,
    fill_array,
    parametrize_gpu_layouts,
    parametrize_shared_gpu_layouts,
)

import hetu_runtime
from support import ranks
from support.job import Job, run_job
from support.layouts import parametrize_layouts

parametrize_call_kinds = pytest.mark.parametrize("kind", ["all_reduce", "message"])


def make_call(comm, kind, array, stream):
    if kind == "all_reduce":
        comm.all_reduce(array, array, stream=stream)
    elif comm.rank == 0:
        comm.recv(array, 1, stream)
    elif comm.rank == 1:
        comm.send(array, 0, stream)


def capture_call(comm, kind, array):
    graph = Graph()
    with graph.capture() as stream:
        make_call(comm, kind, array, stream)
    return graph


def lose_peer_during_replays(rank, size, action, first_rank):
    comm, array = ranks.create_group(), create_array()
    time.sleep(0.2 * (rank != first_rank))
    graph = capture_all_reduce(comm, array)

    def replay_steps(step_count):
        for step in range(step_count):
            fill_array(array, step)
            graph.launch()
            # No call of the communicator is made, and no invalid result may be seen.
            assert_array_equals(array, step * size)

    if rank == 1:
        replay_steps(20)
        time.sleep(0.5)
        if action == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return comm.abort() if action == "abort" else None
    with pytest.raises(hetu_runtime.PeerError, match="rank 1"):
        replay_steps(21)
    for _ in range(3):
        graph.launch()
    fill_array(array, 0)
    ranks.print_line("<released>")


@pytest.mark.parametrize(
    ("action", "first_rank"), [("kill", 0), ("kill", 1), ("abort", 2), ("exit", 1)]
)
@parametrize_layouts("emulated", "cuda_ipc", "nccl", "mixed")
def test_lost_peer_is_reported_and_the_streams_are_released(layout, action, first_rank):
    options = {"layout": layout, "launcher": "manual"}
    with Job(lose_peer_during_replays, 3, action, first_rank, **options) as job:
        statuses = job.wait()
    assert statuses == [0, -signal.SIGKILL if action == "kill" else 0, 0], job.output
    assert job.output.count("<released>") == 2, job.output


def lose_message_peer(rank, size, survivor):
    comm, array = ranks.create_group(), create_array(rank + 1)
    graph = capture_call(comm, "message", array)
    graph.run()
    comm.barrier()
    if rank != survivor:
        os.kill(os.getpid(), signal.SIGKILL)
    fill_array(array, 7)
    with pytest.raises(hetu_runtime.PeerError, match="the replay of captured call 1"):
        graph.launch()
        graph.launch()
        comm.synchronize()
    assert_array_equals(array, 7)


@pytest.mark.parametrize("survivor", [0, 1])
@parametrize_shared_gpu_layouts
def test_replayed_message_to_a_dead_peer_is_reported(layout, survivor):
    with Job(lose_message_peer, 2, survivor, layout=layout, launcher="manual") as job:
        assert job.wait()[survivor] == 0, job.output


def replay_after_an_idle_abort(rank, size):
    comm, control = ranks.create_group(), ranks.create_group()
    array = create_array(rank + 1)
    graph = capture_all_reduce(comm, array)
    comm.synchronize()
    control.barrier()
    if rank == 1:
        comm.abort("a test")
    else:
        time.sleep(0.5)
        with pytest.raises(hetu_runtime.PeerError, match="a test"):
            graph.launch()
            array.get()
    control.barrier()
    assert_array_equals(array, rank + 1)


@parametrize_shared_gpu_layouts
def test_replay_after_an_unnoticed_abort_raises(layout):
    run_job(replay_after_an_idle_abort, 2, layout=layout)


def close_with_a_launched_replay_after_an_abort(rank, size):
    comm, control = ranks.create_group(), ranks.create_group()
    array, token = create_array(rank + 1), create_array()
    graph = capture_all_reduce(comm, array)
    comm.synchronize()
    if rank == 0:
        control.recv(token, 1, graph.stream)  # keeps the replay from starting before the close
        graph.launch()
        control.barrier()
        with pytest.raises(hetu_runtime.PeerError, match="a test"):
            comm.stop()
    else:
        control.barrier()
        comm.abort("a test")
        time.sleep(1)
        control.send(token, 0)
    assert_array_equals(array, rank + 1)


@parametrize_shared_gpu_layouts
def test_close_reports_a_launched_replay_that_an_abort_has_canceled(layout):
    run_job(close_with_a_launched_replay_after_an_abort, 2, layout=layout)


def replay_after_close(rank, size, kind, closing_rank):
    comm, control = ranks.create_group(), ranks.create_group()
    array = create_array(rank + 1)
    time.sleep(0.2 * rank)
    graph = capture_call(comm, kind, array)
    comm.synchronize()
    control.barrier()
    if rank == closing_rank:
        comm.stop()
        for _ in range(3):
            graph.run()
        control.barrier()
    else:
        with pytest.raises(hetu_runtime.PeerError):
            control.barrier()
            graph.launch()
            comm.synchronize()
    control.barrier()
    assert_array_equals(array, rank + 1)


@parametrize_call_kinds
@pytest.mark.parametrize("closing_rank", [0, 1])
@parametrize_shared_gpu_layouts
def test_replay_after_close_is_reported_and_writes_nothing(layout, kind, closing_rank):
    with Job(replay_after_close, 2, kind, closing_rank, layout=layout, launcher="manual") as job:
        statuses = job.wait()
    assert job.output.count("<finished>") == 2 and statuses[closing_rank], job.output
    assert f"rank {closing_rank} has replayed a CUDA graph after group" in job.output


def replay_after_all_have_closed(rank, size):
    comm, array = ranks.create_group(), create_array(1)
    graph = capture_all_reduce(comm, array)
    graph.run()
    comm.stop()
    graph.run()
    graph.destroy()


@parametrize_layouts("nccl", "mixed")
def test_replay_through_closed_nccl_communicators_ends(layout):
    with Job(replay_after_all_have_closed, 3, layout=layout, launcher="manual") as job:
        job.wait()
    assert job.output.count("<finished>") == job.output.count("has replayed a CUDA") == 3, (
        job.output
    )


def capture_on_one_rank(rank, size, kind):
    comm, array, graph = ranks.create_group(), create_array(1), Graph()
    with pytest.raises(hetu_runtime.MismatchError, match="under CUDA graph capture"):
        if rank == 1:
            with graph.capture() as stream:
                make_call(comm, kind, array, stream)
        else:
            make_call(comm, kind, array, graph.stream)
        for _ in range(500):
            comm.synchronize()
            time.sleep(0.01)


@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        ("emulated", "all_reduce"),
        ("emulated", "message"),
        ("emulated_multi_host", "all_reduce"),
        *(
            pytest.param(layout, kind, marks=pytest.mark.gpu)
            for layout in ("cuda_ipc", "nccl")
            for kind in ("all_reduce", "message")
        ),
    ],
)
def test_capture_on_only_one_rank_is_a_mismatch(layout, kind):
    run_job(capture_on_one_rank, 2, kind, layout=layout)


def replay_different_graphs(rank, size, kind, is_shared_gpu):
    # NCCL's initialization, which the timeout covers too, can take longer.
    comm = ranks.create_group(timeout=5 + 5 * rank if is_shared_gpu else None)
    arrays = [create_array(rank + 1), create_array(rank + 1)]
    graphs = [capture_call(comm, kind, array) for array in arrays]
    error, pattern = hetu_runtime.MismatchError, "replays another graph"
    if is_shared_gpu:
        error, pattern = (
            hetu_runtime.WaitTimeoutError,
            "for rank 1 in the replay of captured call 1",
        )
    with pytest.raises(error, match=pattern):
        graphs[rank].launch()
        if kind == "all_reduce" or rank == 0:
            arrays[rank].get()
            pytest.fail("the output was readable before the report")
        for _ in range(1000):
            comm.synchronize()
            time.sleep(0.01)
    if is_shared_gpu:
        assert_array_equals(arrays[rank], rank + 1)


@parametrize_call_kinds
@parametrize_gpu_layouts
def test_replaying_different_graphs_is_reported(layout, kind):
    is_shared_gpu = layout in ("emulated", "cuda_ipc")
    run_job(replay_different_graphs, 2, kind, is_shared_gpu, layout=layout)
