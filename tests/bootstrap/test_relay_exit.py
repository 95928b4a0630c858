"""The other ranks still reach each other once the process of the relay server has ended."""

import os
import signal
import sys
import time

import numpy as np
import psutil
import pytest
from rank_programs import TWO_HOSTS, assert_sums, create_command, require_namespaces

from hetu_runtime import PeerError
from support import ranks
from support.job import Job
from support.paths import ROOT
from support.process import wait_until


def outlive_rank_zero(world, ending):
    """Each of the four ranks is a host, so only the control plane tells it of the others."""
    survivors = world.split(0 if world.rank else None)
    idle_group = world.split(0 if world.rank else None)
    if world.rank == 0:
        world.barrier()
        time.sleep(0.3)
        if ending == "exit":
            sys.exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    world.barrier()
    with pytest.raises(PeerError, match="rank 0 has " + {"exit": "exited", "kill": "died"}[ending]):
        world.barrier()
    with_rank_3, without_rank_3 = survivors.split(0), survivors.split(world.rank // 3)
    survivors.barrier()
    if world.rank == 2:
        time.sleep(0.3)
        idle_group.abort("a test")
    with pytest.raises(PeerError, match=r"rank 2 of the job\) has aborted the communicator"):
        idle_group.barrier()
    survivors.barrier()
    if world.rank == 3:
        time.sleep(0.3)
        os._exit(0)
    with pytest.raises(PeerError, match=r"rank 3 of the job\) has died"):
        with_rank_3.barrier()
    without_rank_3.barrier()
    if world.rank == 1:
        with pytest.raises(PeerError, match=r"rank 2 of the job\) has (exited|destroyed)"):
            without_rank_3.barrier()


def run_on_separate_hosts(rank, size, ending):
    os.environ["HETU_HOST_ID"] = f"host{rank}"
    outlive_rank_zero(ranks.create_group(), ending)


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_aborts_exits_and_splits_work_without_rank_zero(ending):
    with Job(run_on_separate_hosts, 4, ending, launcher="manual") as job:
        statuses = job.wait()
    assert statuses[1:] == [0, 0, 0] and job.output.count("<finished>") == 2, job.output


def abort_while_relay_is_paused(rank, size):
    group = ranks.create_group()
    process_ids = group.all_gather_object(os.getpid())
    if rank == 0:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGSTOP)
    elif rank == 1:
        relay_process = psutil.Process(process_ids[0])
        wait_until(lambda: relay_process.status() == psutil.STATUS_STOPPED, 60, "rank 0 runs")
        group.abort("a test")
        relay_process.kill()
    else:
        with pytest.raises(PeerError, match="rank 1 has aborted the communicator: a test"):
            group.recv(np.zeros(1), 1)


def test_messages_that_the_relay_has_lost_are_sent_again():
    with Job(abort_while_relay_is_paused, 3, launcher="manual") as job:
        statuses = job.wait()
    assert statuses[1:] == [0, 0], job.output


def test_ranks_of_two_hosts_reach_each_other(tmp_path):
    """Rank 1 connects to the relay through loopback, and ranks 2 and 3 through the network."""
    code = f"""
sys.path[:0] = ["{ROOT}/tests", "{ROOT}/tests/bootstrap"]
from test_key_value_store import DirectoryStore
from test_relay_exit import outlive_rank_zero
rank = 2 * int(os.environ["NODE_INDEX"]) + int(os.environ["LOCAL_INDEX"])
os.environ["HETU_HOST_ID"] = f"host{{rank}}"
outlive_rank_zero(init_process_group(4, rank, store=DirectoryStore("{tmp_path}")), "exit")
print_sum(init_process_group(1, 0), f"rank{{rank}}_")
"""
    script = 'LOCAL_INDEX=0 "$@" & LOCAL_INDEX=1 "$@" && wait $!'
    ranks_command = ["sh", "-c", script, "-", *create_command(code)]
    command = [*require_namespaces(), "bash", TWO_HOSTS, tmp_path, *ranks_command]
    assert_sums(["rank1_0/1=1", "rank2_0/1=1"], (command, {}))
