"""Host arrays between simulated hosts, over PyTorch's Gloo as the program's transport."""

import atexit
import os
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from rank_programs import TWO_HOSTS, assert_sums, require_namespaces

from hetu_runtime import CommError, MismatchError, PeerError, WaitTimeoutError
from hetu_runtime.distributed import init_process_group
from support import ranks
from support.job import Job, run_job
from support.process import wait_until
from support.pytorch import parametrize_torch_versions
from support.requirements import require_module

#: Empty, inline, above the inline limit, with markers, and two slices.
ELEMENT_COUNTS = [0, 3, 16384, 16385, 40_000, 9_500_000]
LARGE_COUNT = 16 << 20
#: Keeps groups open until the process exits.
_open_groups = []


def get_job_options(torch_version, host_indices):
    rank_env = {rank: {"HETU_HOST_ID": f"host{index}"} for rank, index in enumerate(host_indices)}
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    return {"torch_version": torch_version, "rank_env": rank_env, "env": env}


def create_group(path, members=None, wrap_transport=lambda transport: transport, **options):
    import torch.distributed

    from hetu_runtime._torch.gloo import GlooTransport

    store = torch.distributed.FileStore(path, -1)
    members = members or list(range(ranks.config["size"]))
    options.setdefault("transport", wrap_transport(GlooTransport(store)))
    rank = members.index(ranks.config["rank"])
    return init_process_group(
        len(members), rank, store=store, global_ranks=members, backend="host", **options
    )


def create_values(rank, count):
    return np.arange(count, dtype=np.int32) + 1000 * rank


def check_all_reduce(group, count=5):
    array = create_values(group.rank, count)
    group.all_reduce(array, array)
    assert np.array_equal(array, sum(create_values(rank, count) for rank in range(group.size)))


def list_thread_names():
    names = []
    for thread in psutil.Process().threads():
        try:
            with open(f"/proc/self/task/{thread.id}/comm") as file:
                names.append(file.read().strip())
        except OSError:
            continue
    return names


def wait_until_links_are_freed():
    def is_freed():
        return not any("gloo" in name or name == "hetu-link" for name in list_thread_names())

    wait_until(is_freed, 20, "a link's threads have leaked")


def check_collectives(group):
    rank, size = group.rank, group.size
    for count in ELEMENT_COUNTS:
        check_all_reduce(group, min(count, 200_000))
        array = create_values(rank, count)
        group.broadcast(array, root=size - 1)
        assert np.array_equal(array, create_values(size - 1, count))
    for count in ELEMENT_COUNTS[1:-1]:
        gathered = np.zeros((size, count), np.int32)
        group.all_gather(create_values(rank, count), gathered, count)
        assert np.array_equal(gathered, [create_values(peer, count) for peer in range(size)])
        exchanged = np.zeros_like(gathered)
        group.all_to_all(gathered + rank, exchanged)
        assert np.array_equal(exchanged, [gathered[rank] + peer for peer in range(size)])
        reduced = np.zeros(count, np.int32)
        group.reduce_scatter(gathered + rank, reduced, count, op="max")
        assert np.array_equal(reduced, gathered[rank] + size - 1)


def check_messages(group):
    rank, size = group.rank, group.size
    counts = ELEMENT_COUNTS[1:-1]
    sends = [
        group.send(create_values(rank, count), (rank + 1) % size, tag=tag, async_op=True)
        for tag, count in enumerate(counts)
    ]
    array = create_values(rank, 100_000)
    reduction = group.all_reduce(array, array, op="min", async_op=True)
    for tag, count in reversed(list(enumerate(counts))):
        received = np.zeros(count, np.int32)
        assert group.recv(received, None, tag=tag) == (rank - 1) % size
        assert np.array_equal(received, create_values((rank - 1) % size, count))
    for request in [*sends, reduction]:
        request.wait()
    assert np.array_equal(array, create_values(0, 100_000))


def communicate(rank, size, path):
    with create_group(path, [0, 1] if rank < 2 else [2, 3]) as one_host:
        check_all_reduce(one_host)
        assert not any("gloo" in name for name in list_thread_names())
    with create_group(path) as group:
        check_collectives(group)
        check_messages(group)
        with group.split(rank % 2, key=-rank) as across_hosts:
            check_collectives(across_hosts)
            check_messages(across_hosts)
    wait_until_links_are_freed()


@parametrize_torch_versions
def test_collectives_messages_and_splits(tmp_path, torch_version):
    run_job(communicate, 4, str(tmp_path / "store"), **get_job_options(torch_version, [0, 0, 1, 1]))


def fail_calls(rank, size, path):
    group = create_group(path)
    child = group.split(0)
    array = np.zeros(LARGE_COUNT, np.int32)
    if rank == 1:
        threading.Timer(0.3, child.abort, ["a test"]).start()
    with pytest.raises(PeerError, match="rank 1 has aborted the communicator: a test"):
        while True:
            child.all_reduce(array, array)
    child.stop()

    with group.split(0) as child:
        if rank == 0:
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGUSR1]).start()
            signal.signal(signal.SIGUSR1, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                child.send(array, 1)
        group.barrier()
        if rank == 1:
            with pytest.raises(PeerError, match="interrupted"):
                child.recv(array, 0)

    with group.split(0) as child, pytest.raises(MismatchError, match="different calls"):
        check_all_reduce(child, 100_000 + rank)

    with create_group(path, [1, 0], group_name="pipeline") as reordered:
        if rank == 0:
            reordered._handle.set_timeout(0.3)
            expected = r"for rank 0 \(rank 1 of the job\) in .* of group \w{8} \(\"pipeline\"\)"
            with pytest.raises(WaitTimeoutError, match=expected):
                reordered.recv(array, 0)
        group.barrier()
        with pytest.raises(WaitTimeoutError):
            reordered.send(np.ones_like(array), 1 - reordered.rank)
    assert not array.any()

    check_all_reduce(group)
    group.stop()
    wait_until_links_are_freed()


@parametrize_torch_versions
def test_abort_interrupt_mismatch_and_timeout_fail_only_their_group(tmp_path, torch_version):
    run_job(fail_calls, 2, str(tmp_path / "store"), **get_job_options(torch_version, [0, 1]))


class FaultyTransport:
    """Its links raise in `method_name`."""

    def __init__(self, transport, method_name):
        self.transport, self.method_name = transport, method_name

    def create_link(self, *arguments):
        def raise_error(*_):
            raise OSError(f"no {self.method_name}")

        link = self.transport.create_link(*arguments)
        setattr(link, self.method_name, raise_error)
        return link


def use_faulty_transports(rank, size, path):
    for method_name in ("connect", "start_send", "start_receive"):

        def wrap_transport(transport, method_name=method_name):
            return FaultyTransport(transport, method_name) if rank == 1 else transport

        with (
            pytest.raises(CommError, match=f"in the program's transport: no {method_name}"),
            create_group(path, wrap_transport=wrap_transport, group_name=method_name) as group,
        ):
            check_all_reduce(group)
    with pytest.raises(MismatchError, match="rank 1 called initialization without a transport"):
        create_group(path, **({"transport": None} if rank else {}))
    with pytest.raises(TypeError, match="transport is 'gloo', but must have the method"):
        create_group(path, transport="gloo")
    wait_until_links_are_freed()


def test_errors_of_the_transport_reach_every_rank(tmp_path):
    run_job(use_faulty_transports, 2, str(tmp_path / "store"), **get_job_options("oldest", [0, 1]))


def survive_peer(rank, size, path):
    array = np.zeros(LARGE_COUNT, np.int32)
    with create_group(path) as group:
        group.barrier()
        if rank == 2:
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGKILL]).start()
        with pytest.raises(PeerError, match="rank 2 has died"):
            while True:
                group.broadcast(array, root=2)
                group.broadcast(array, root=0)
    wait_until_links_are_freed()


@parametrize_torch_versions
def test_peer_that_dies_in_a_transfer_is_named(tmp_path, torch_version):
    options = get_job_options(torch_version, [0, 1, 2])
    with Job(survive_peer, 3, str(tmp_path / "store"), **options) as job:
        statuses = job.wait()
    assert statuses[:2] == [0, 0] and job.output.count("<finished>") == 2, job.output


def exit_without_closing(rank, size, path):
    """Rank 1 exits with buffered sends, and rank 2 sends in an exit handler."""
    group = create_group(path)
    _open_groups.append(group)
    pids = group.all_gather_object(os.getpid())
    if rank == 1:
        for index in range(100):
            group.send(create_values(index, 16384), 0)
    elif rank == 2:
        atexit.register(group.send, create_values(2, 16384), 0, tag=1)
        group.recv(np.zeros(1), 0)
    else:
        time.sleep(1)
        array = np.zeros(16384, np.int32)
        for index in range(100):
            assert group.recv(array, None) == 1
            assert np.array_equal(array, create_values(index, 16384))
        request = group.recv(array, None, tag=1, async_op=True)
        time.sleep(3)
        group.send(np.zeros(1), 2)
        request.wait()
        assert request.source == 2 and np.array_equal(array, create_values(2, 16384))
        # A rank that is still closing the group would report the failure too.
        wait_until(lambda: not any(map(psutil.pid_exists, pids[1:])), 60, "a peer has not exited")
        with pytest.raises(PeerError, match="rank 1 has exited"):
            group.recv(array, 1)


@parametrize_torch_versions
def test_clean_exit_delivers_buffered_sends(tmp_path, torch_version):
    options = get_job_options(torch_version, [0, 1, 2])
    run_job(exit_without_closing, 3, str(tmp_path / "store"), **options)


def raise_with_pending_work(rank, size, path):
    group = create_group(path)
    request = group.recv(np.zeros(LARGE_COUNT, np.int32), 1 - rank, async_op=True)
    if (child_id := os.fork()) == 0:
        raise SystemExit(0)
    assert os.waitpid(child_id, 0)[1] == 0
    check_all_reduce(group)
    if rank == 1:
        time.sleep(0.5)
        raise ValueError("a test")
    with pytest.raises(PeerError, match=r"rank 1 has failed with ValueError"):
        request.wait()


def test_fork_and_uncaught_exception_do_not_crash(tmp_path):
    options = get_job_options("oldest", [0, 1])
    with Job(raise_with_pending_work, 2, str(tmp_path / "store"), use_exec=True, **options) as job:
        assert job.wait() == [0, 1], job.output


def test_ddp_on_two_hosts_matches_a_single_process(tmp_path):
    """Each host's name resolves to loopback, and GLOO_SOCKET_IFNAME is unset."""
    require_module("torch")
    script = (
        'unset GLOO_SOCKET_IFNAME; exec "$0" -m torch.distributed.run --nnodes=2'
        ' --nproc-per-node=2 --node-rank=$NODE_INDEX --master-addr=node0 "$1"'
    )
    torchrun = ["sh", "-c", script, sys.executable, TWO_HOSTS.with_name("two_host_ddp.py")]
    command = [*require_namespaces(), "bash", TWO_HOSTS, tmp_path, *torchrun]
    assert_sums(["0/4=2", "1/4=4", "2/4=2", "3/4=4"], (command, {}))
