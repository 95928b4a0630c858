"""Communicators that are created through a key-value store of the program."""

import ctypes
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import psutil
import pytest
from rank_programs import TWO_HOSTS, assert_sums, create_command, require_namespaces

from hetu_runtime import CommError, WaitTimeoutError
from hetu_runtime.distributed import init_process_group
from support import abi, ranks
from support.job import run_job
from support.layouts import parametrize_layouts
from support.paths import ROOT
from support.process import wait_until
from support.requirements import require_module


class DirectoryStore:
    """Has a file for each key. `get` raises for a missing key."""

    def __init__(self, directory):
        self.directory = Path(directory)

    def set(self, key, value):
        temporary_path = self.directory / f"{threading.get_native_id()}.{quote(key, '')}"
        temporary_path.write_bytes(value)
        temporary_path.rename(self.directory / quote(key, ""))

    def get(self, key):
        return (self.directory / quote(key, "")).read_bytes()


def reduce_in_subset(store, members, rank, group_name):
    options = {"store": store, "group_name": group_name, "device": ranks.get_device()}
    with init_process_group(len(members), members.index(rank), **options) as group:
        array = abi.create_floats([2**rank], ranks.get_device())
        # On one stream, the calls of concurrent threads could be queued in opposite orders.
        group.all_reduce(array, array, async_op=True).wait()
        assert array.get()[0] == sum(2**member for member in members)


def create_concurrently_and_repeatedly(store, rank):
    """Each name is used twice, with another rank 0."""
    for subsets in ([[0, 1, 2], [2, 0], [1, 2], [1]], [[2, 1, 0], [0, 1], [2, 0], [0]]):
        with ThreadPoolExecutor(len(subsets)) as executor:
            futures = [
                executor.submit(reduce_in_subset, store, members, rank, f"subset {index}")
                for index, members in enumerate(subsets)
                if rank in members
            ]
        for future in futures:
            future.result()
        reduce_in_subset(store, [0, 1, 2], rank, "")


def use_directory_store(rank, size, directory):
    create_concurrently_and_repeatedly(DirectoryStore(directory), rank)


@parametrize_layouts("host", "emulated")
def test_subsets_share_one_store(tmp_path, layout):
    run_job(use_directory_store, 3, str(tmp_path), layout=layout)


def use_torch_store(rank, size, path):
    import torch.distributed

    store = torch.distributed.PrefixStore("prefix", torch.distributed.FileStore(path, size))
    create_concurrently_and_repeatedly(store, rank)
    if rank == 1:
        with pytest.raises(WaitTimeoutError, match="no reply in key"):
            init_process_group(2, 1, store=store, group_name="unused", timeout=0.2)
    reduce_in_subset(store, [0, 1, 2], rank, "")


@pytest.mark.endurance
def test_torch_store_works_and_does_not_block_the_timeout(tmp_path):
    require_module("torch")
    run_job(use_torch_store, 3, str(tmp_path / "store"))


def reuse_one_name(rank, size, directory):
    process, listen_addresses = psutil.Process(), set()

    class ObservingStore(DirectoryStore):
        def set(self, key, value):
            if key.endswith("reply") and rank == 0:
                sockets = process.net_connections()
                listen_addresses.update(one.laddr.ip for one in sockets if one.status == "LISTEN")
            super().set(key, value)

    def count_resources():
        return process.num_fds(), process.num_threads()

    store = ObservingStore(directory)
    reduce_in_subset(store, [0, 1], rank, "")
    time.sleep(0.2)
    fd_count, thread_count = count_resources()
    for _ in range(10):
        reduce_in_subset(store, [0, 1], rank, "")
    wait_until(lambda: count_resources() <= (fd_count, thread_count), 10, "resources have leaked")
    assert listen_addresses == (set() if rank else {"127.0.0.1"})


def test_one_host_listens_on_loopback_and_leaks_nothing(tmp_path):
    run_job(reuse_one_name, 2, str(tmp_path), env={"HETU_PORT": "1", "CUPYX_DISTRIBUTED_PORT": "x"})


def fail_and_retry(rank, size, directory):
    store = DirectoryStore(directory)
    expected = [r"for ranks 1, 2 in initialization \(no request", r"for rank 0 in .*\(no reply"]
    with pytest.raises(WaitTimeoutError, match=expected[rank]):
        init_process_group(3, rank, store=store, group_name=f"only rank {rank}", timeout=0.2)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(KeyboardInterrupt):
        init_process_group(3, rank, store=store, group_name=f"only rank {rank}")
    reduce_in_subset(store, [0, 1], rank, "")
    for name in ("only rank 0", "only rank 1"):
        reduce_in_subset(store, [0, 1], rank, name)


def test_timeout_and_interrupt_end_the_wait_and_allow_a_retry(tmp_path):
    run_job(fail_and_retry, 2, str(tmp_path))


def share_one_name(rank, size, directory):
    store = DirectoryStore(directory)
    if rank < 3:
        # No group can complete, so ranks 0 and 2 overlap as rank 0.
        with pytest.raises(ValueError, match=r'two callers .* as rank 0 with group_name "same"'):
            if rank == 2:
                pattern = "hetu-runtime%2Fsame%2F[01]%2Fclaim"
                wait_until(lambda: len(list(store.directory.glob(pattern))) == 2, 60, "claims")
            init_process_group(3, rank % 2, store=store, group_name="same")
    members = [rank % 2, rank % 2 + 2]
    options = {"store": store, "group_name": "same", "global_ranks": members}
    with init_process_group(2, rank // 2, **options) as group:
        assert group.all_gather_object(rank) == members


def test_concurrent_groups_of_one_name_fail_unless_their_global_ranks_differ(tmp_path):
    run_job(share_one_name, 4, str(tmp_path))


def restart_after_reply(rank, size, directory):
    class FailingStore(DirectoryStore):
        def get(self, key):
            value = super().get(key)
            assert b"port" not in value, "a crash"
            return value

    if rank == 1:
        with pytest.raises(CommError, match="a crash"):
            init_process_group(2, 1, store=FailingStore(directory))
    reduce_in_subset(DirectoryStore(directory), [0, 1], rank, "")


def test_rank_that_restarts_after_its_reply_gets_another(tmp_path):
    run_job(restart_after_reply, 2, str(tmp_path))


def report_names(rank, size, directory):
    options = {"store": DirectoryStore(directory), "group_name": "data", "global_ranks": [6, 4]}
    with init_process_group(2, rank, **options) as group, group.split(0, key=-rank) as child:
        for stalled_group, name in [(child, 'split from "data"'), (group, '"data"')]:
            if rank == 0:
                stalled_group._handle.set_timeout(0.1)
            peer = 1 - stalled_group.rank
            awaited = stalled_group.rank if rank else peer
            expected = rf"for rank {awaited} \(rank 4 of the job\) in .* group \w{{8}} \({name}\)"
            with pytest.raises(WaitTimeoutError, match=expected):
                stalled_group.recv(np.zeros(1), peer)


def test_reports_give_the_group_name_and_global_ranks(tmp_path):
    run_job(report_names, 2, str(tmp_path))


def use_faulty_stores(rank, size):
    def join(get, **options):
        store = SimpleNamespace(set=lambda key, value: None, get=get)
        init_process_group(2, 1, store=store, **options)

    def raise_interrupt(key):
        raise KeyboardInterrupt

    def block_forever(key):
        """Blocks outside Python, where no signal handler runs."""
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.CDLL(None).pthread_mutex_lock(mutex)

    with pytest.raises(CommError, match=r'get\("hetu-runtime//1/reply"\) failed: KeyError') as info:
        join({}.__getitem__)
    assert isinstance(info.value.__cause__, KeyError)
    with pytest.raises(KeyboardInterrupt):
        join(raise_interrupt)
    for value in (None, np.ones(2), b"x" * 5000, b"\xff", "text"):
        with pytest.raises(CommError, match=r"returned .*; expected the"):
            join(lambda key, value=value: value)
    with pytest.raises(WaitTimeoutError, match=r'get\(".*"\) has not returned within 1.5 s'):
        join(block_forever, timeout=1.5)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(KeyboardInterrupt):
        join(block_forever)
    for global_ranks in ([1], [1, 1], [0, -1]):
        with pytest.raises(ValueError, match=r"global.rank.* but"):
            join(block_forever, global_ranks=global_ranks)
    with pytest.raises(CommError, match=r"set\(.*\) failed: FileNotFoundError"):
        init_process_group(2, 0, store=DirectoryStore("/nonexistent"))
    with pytest.raises(TypeError, match=r"store is \{\}, but must have the methods set"):
        init_process_group(2, 0, store={})
    with pytest.raises(ValueError, match="store requires n_devices, rank"):
        init_process_group(store=DirectoryStore("."))
    with pytest.raises(ValueError, match="group_name is 'name', but requires store"):
        init_process_group(group_name="name")


def test_errors_and_stalls_of_the_store_are_reported():
    output = run_job(use_faulty_stores, 1, env={"HETU_WARN_AFTER": "0.5"})
    assert """0.5 s for the store's get("hetu-runtime//1/reply") to return""" in output, output


def test_two_hosts_connect_through_a_store(tmp_path):
    """Each host has two ranks, and an address in common that reaches no other host."""
    code = f"""
import sys
sys.path[:0] = ["{ROOT}/tests", "{ROOT}/tests/bootstrap"]
from test_key_value_store import DirectoryStore
node_index = int(os.environ["NODE_INDEX"])
rank = 2 * node_index + int(os.environ["LOCAL_INDEX"])
store = DirectoryStore("{tmp_path}")
for options in [{{}}, {{"host": "node0"}}, {{"host": "10.77.0.1", "port": 20000}}]:
    group = init_process_group(4, rank, store=store, timeout=60, **(options if rank == 0 else {{}}))
    group.barrier()
    print_sum(group.split(node_index))
"""
    script = (
        'ip address add 10.88.0.1/32 dev lo; LOCAL_INDEX=0 "$@" & LOCAL_INDEX=1 "$@" && wait $!'
    )
    ranks_command = ["sh", "-c", script, "-", *create_command(code)]
    command = [*require_namespaces(), "bash", TWO_HOSTS, tmp_path, *ranks_command]
    assert_sums(["0/2=3", "1/2=3"] * 6, (command, {}))
