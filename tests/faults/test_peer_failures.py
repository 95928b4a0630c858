"""A rank exits, makes a mismatched call or is delayed: its peers fail quickly with the cause."""

import contextlib
import os
import re
import signal
import threading
import time
from ctypes import byref

import numpy as np
import pytest

import hetu_runtime
from support import abi, ranks
from support.abi import mpi_nccl
from support.job import Job, run_expecting_failure, run_job
from support.layouts import parametrize_layouts

GPU_TRANSPORTS = ["emulated", "cuda_ipc", "nccl"]
parametrize_frontends = pytest.mark.parametrize("frontend", ["hetu", "python"])


class Communicator:
    """One communicator, used through Hetu's symbols ("hetu") or the Python package ("python")."""

    def __init__(self, frontend, rank, size):
        self.group = ranks.create_group() if frontend == "python" else None
        self.comm = None if self.group else abi.create_nccl_comm(rank, size)

    def call(self, kind, array, argument=0):
        """`argument` is the op of an all_reduce, the root of a broadcast, or a peer."""
        if self.group and kind == "all_reduce":
            self.group.all_reduce(array, array, ["sum", "prod"][argument])
        elif self.group:
            getattr(self.group, kind)(array, argument)
        else:
            arrays = [array.handle] * (1 if kind in ("send", "recv") else 2)
            function = getattr(mpi_nccl, "dlarray" + kind.title().replace("_", ""))
            function(
                *arrays, abi.F32 if array.dtype == np.float32 else 2, argument, self.comm, None
            )

    def synchronize(self, array):
        """Waits on the stream, as an application does."""
        array.get()
        if self.group:
            self.group.synchronize()

    def destroy(self):
        self.group.stop() if self.group else mpi_nccl.commDestroyNccl(byref(self.comm))


def create_ones(count=400_000, dtype="f"):
    return abi.NDArray(np.ones(count, dtype), ranks.get_device())


@contextlib.contextmanager
def report_errors(rank, comm=None):
    """Prints the package's exception, and checks that the group can still be destroyed."""
    try:
        yield
    except hetu_runtime.CommError as error:
        ranks.print_line(f"{type(error).__name__} on rank {rank}: {error}")
        if comm:
            comm.destroy()
        ranks.print_line("destroyed at", time.time())
        raise SystemExit(3) from None


def parse_error_reports(output):
    """Maps each rank that reported an error to its message."""
    return dict(re.findall(r"^(?:hetu-runtime: .*?|\w+Error) on rank (\d+): (.*)", output, re.M))


def exit_rank(exit_method):
    ranks.print_line("exiting at", time.time())
    if exit_method == "exit":
        raise SystemExit(0)
    os.kill(os.getpid(), getattr(signal, exit_method))


def run_with_exiting_rank(rank, size, frontend, exit_method, phase):
    if phase == "initialization" and rank == 1:
        time.sleep(1)
        exit_rank(exit_method)
    with report_errors(rank):
        comm = Communicator(frontend, rank, size)
    array = create_ones()
    with report_errors(rank, comm):
        comm.call("all_reduce", array)
        comm.synchronize(array)
        if rank == 1 and phase == "during":
            threading.Timer(0.3, exit_rank, [exit_method]).start()
        elif rank == 1:
            exit_rank(exit_method)
        if phase == "message":
            comm.call("recv", array, 1)
            comm.synchronize(array)
        while True:
            comm.call("all_reduce", array)
            comm.synchronize(array)


def assert_ends_within_two_seconds(job):
    job.wait(60)
    assert time.time() - float(re.search(r"exiting at (\S+)", job.output)[1]) < 2, job.output


@pytest.mark.timing
@pytest.mark.parametrize(
    ("exit_method", "phase"),
    [("SIGKILL", "during"), ("SIGSEGV", "before"), ("exit", "before"), ("SIGKILL", "message")],
)
@parametrize_frontends
@parametrize_layouts("host", *GPU_TRANSPORTS)
def test_peer_exit_error_reports_failed_rank(layout, frontend, exit_method, phase):
    # No launcher terminates a manual job, but Hetu's symbols need one for the rendezvous.
    launcher = "manual" if frontend == "python" else "builtin"
    with Job(
        run_with_exiting_rank, 3, frontend, exit_method, phase, layout=layout, launcher=launcher
    ) as job:
        job.wait_for_output("exiting at")
        job.wait_for_output(
            "destroyed at" if frontend == "python" else "cannot finish", 2, timeout=20
        )
        elapsed = time.time() - float(re.search(r"exiting at (\S+)", job.output)[1])
        assert any(job.wait(30)) and elapsed < 2, job.output
    messages = parse_error_reports(job.output)
    assert set(messages) == {"0", "2"}, job.output
    assert all("rank 1 has" in message for message in messages.values()), job.output


@pytest.mark.timing
@pytest.mark.parametrize("exit_method", ["SIGKILL", "exit"])
@parametrize_frontends
def test_peer_exit_during_initialization_reports_failed_rank(frontend, exit_method):
    with Job(run_with_exiting_rank, 3, frontend, exit_method, "initialization") as job:
        assert_ends_within_two_seconds(job)
    messages = parse_error_reports(job.output)
    assert set(messages) == {"0", "2"}, job.output
    assert all("rank 1 has" in message for message in messages.values()), job.output


@pytest.mark.timing
@pytest.mark.parametrize("launcher", ["openmpi4", "mpich"])
@parametrize_frontends
@parametrize_layouts("host", "multi_host", "emulated_multi_host")
def test_peer_exit_under_mpi_reports_failed_rank(layout, frontend, launcher):
    """mpirun terminates a job whose rank is killed, but not one whose rank exits normally."""
    with Job(
        run_with_exiting_rank, 3, frontend, "exit", "before", layout=layout, launcher=launcher
    ) as job:
        job.wait_for_output("cannot finish")
        assert time.time() - float(re.search(r"exiting at (\S+)", job.output)[1]) < 2
        assert any(job.wait(30))
    assert all("rank 1 has" in message for message in parse_error_reports(job.output).values()), (
        job.output
    )


def fork_and_exit(rank, size):
    comm = ranks.create_group()
    comm.barrier()
    if rank == 0:
        if os.fork() == 0:
            time.sleep(4)
            os._exit(0)
        exit_rank("SIGKILL")
    with report_errors(rank):
        comm.split(0)


@pytest.mark.timing
def test_peer_exit_is_detected_while_its_child_runs():
    with Job(fork_and_exit, 2, launcher="manual") as job:
        assert_ends_within_two_seconds(job)
    assert "rank 0 has died" in parse_error_reports(job.output)["1"]


#: Rank 1's call while the others all-reduce 400,000 floats, and its text in the error.
MISMATCHES = {
    "count": (("all_reduce", 400_002, "f", 0), "all_reduce(400002 x f32, sum"),
    "empty": (("all_reduce", 0, "f", 0), "all_reduce(0 x f32, sum"),
    "dtype": (("all_reduce", 400_000, "i", 0), "all_reduce(400000 x i32, sum"),
    "op": (("all_reduce", 400_000, "f", 1), "all_reduce(400000 x f32, prod"),
    "kind": (("broadcast", 400_000, "f", 1), "broadcast(400000 x f32, root 1"),
    "root": (("broadcast", 400_000, "f", 1), "broadcast(400000 x f32, root 1"),
}


def make_mismatched_call(rank, size, frontend, case):
    comm = Communicator(frontend, rank, size)
    majority_kind = "broadcast" if case == "root" else "all_reduce"
    kind, count, dtype, argument = (
        MISMATCHES[case][0] if rank == 1 else (majority_kind, 400_000, "f", 0)
    )
    array = abi.NDArray(np.full(count, rank + 2, dtype), ranks.get_device())
    with report_errors(rank, comm):
        try:
            comm.call(kind, array, argument)
            comm.synchronize(array)
            time.sleep(1)  # the consistency check may report after the call has returned
            comm.call(majority_kind, array)
        finally:
            if ranks.config["layout"] in ("host", "emulated", "cuda_ipc"):
                ranks.print_line("unchanged:", (array.get() == rank + 2).all())


# A report across hosts omits a rank whose call is more than 150 ms late.
@pytest.mark.timing
@pytest.mark.parametrize("case", MISMATCHES)
@parametrize_frontends
@parametrize_layouts("host", "multi_host", *GPU_TRANSPORTS)
def test_mismatch_error_reports_the_call_of_each_rank(layout, frontend, case):
    output = run_expecting_failure(make_mismatched_call, 3, frontend, case, layout=layout)
    messages = parse_error_reports(output)
    # mpirun terminates the job when the first rank fails.
    assert len(messages) == 3 or (messages and layout == "multi_host"), output
    for message in messages.values():
        assert f"rank 1 called {MISMATCHES[case][1]}" in message, output
        assert "ranks 0, 2 called " in message, output
    assert "unchanged: False" not in output
    assert (
        frontend == "hetu"
        or layout in ("multi_host", "nccl")
        or output.count("unchanged: True") == 3
    )


def exchange_mismatched_message(rank, size, frontend):
    comm, array = Communicator(frontend, rank, size), create_ones(1000, "fi"[rank])
    with report_errors(rank, comm):
        comm.call(["send", "recv"][rank], array, 1 - rank)
        comm.synchronize(array)
        time.sleep(1)
        comm.call(["recv", "send"][rank], array, 1 - rank)
        comm.synchronize(array)


@parametrize_frontends
@parametrize_layouts("host", "multi_host", "emulated_multi_host", *GPU_TRANSPORTS)
def test_message_mismatch_reports_both_descriptors(layout, frontend):
    output = run_expecting_failure(exchange_mismatched_message, 2, frontend, layout=layout)
    assert re.search(
        r"rank 0 sent message\(1000 x f32.*rank 1 expected message\(1000 x i32", output
    )


def pass_mismatched_arguments(rank, size, case):
    comm = ranks.create_group()
    with pytest.raises(hetu_runtime.MismatchError, match="different calls"):
        if case == "lengths":
            arrays = [np.ones(3 + rank), np.ones(4 - rank)]
            comm.all_reduce(arrays, arrays)
        elif case == "uneven":
            comm.all_to_all_uneven(np.ones(2), np.ones(2 + rank), [1, 1], [1 + rank, 1])
        else:
            array = create_ones() if rank else np.ones(400_000, "f")
            comm.all_reduce(array, array)
            comm.synchronize()


@pytest.mark.parametrize("case", ["lengths", "uneven", "location"])
def test_mismatched_list_lengths_counts_and_locations_raise(case):
    run_job(pass_mismatched_arguments, 2, case, layout="emulated")


def reduce_with_delayed_rank(rank, size, frontend, seconds):
    comm, array = Communicator(frontend, rank, size), create_ones()
    time.sleep(seconds * (rank == 1))
    with report_errors(rank, comm):
        comm.call("all_reduce", array)
        comm.synchronize(array)
    assert array.get()[-1] == size


@parametrize_frontends
@parametrize_layouts("host", "multi_host", *GPU_TRANSPORTS)
def test_stall_warning_reports_delayed_rank_once(layout, frontend):
    output = run_job(
        reduce_with_delayed_rank, 2, frontend, 4, layout=layout, env={"HETU_WARN_AFTER": "1.5"}
    )
    assert len(re.findall(r"rank 0 has waited \S+ s for rank 1 in all_reduce\(400000", output)) == 1


@parametrize_frontends
@parametrize_layouts("host", "multi_host", *GPU_TRANSPORTS)
def test_timeout_reports_delayed_rank(layout, frontend):
    # The timeout also applies to initialization, which takes NCCL a few seconds.
    timeout = 12 if layout in ("cuda_ipc", "nccl") else 3
    options = {"layout": layout, "env": {"HETU_TIMEOUT": f" {timeout} S"}}
    output = run_expecting_failure(reduce_with_delayed_rank, 2, frontend, timeout + 3, **options)
    assert re.search(
        r"the timeout expired.* for rank 1 in all_reduce", parse_error_reports(output)["0"]
    )


def call_groups_in_opposite_order(rank, size):
    calls = [
        (ranks.create_group(), "all_reduce", create_ones(10)),
        (ranks.create_group(), "broadcast", create_ones(20)),
    ]
    for comm, kind, array in calls[:: 1 - 2 * rank]:
        getattr(comm, kind)(*[array] * (2 if kind == "all_reduce" else 1))
    array.get()


@parametrize_layouts("host", "emulated", "cuda_ipc")
def test_two_groups_in_opposite_order_are_reported_with_both_calls(layout):
    pattern = r"in all_reduce\(10 x.*; rank 1 is waiting in broadcast\(20 x"
    with Job(call_groups_in_opposite_order, 2, layout=layout, env={"HETU_WARN_AFTER": "2"}) as job:
        job.wait_for_output("; rank 1 is waiting in broadcast")
    assert re.search(pattern, job.output), job.output


def wait_for_sleeping_peer(rank, size, frontend):
    comm, array = Communicator(frontend, rank, size), create_ones()
    ranks.print_line("waiting")
    time.sleep(60 * rank)
    comm.call("all_reduce", array)
    array.get()


@pytest.mark.timing
@pytest.mark.parametrize(
    ("launcher", "frontend"),
    [
        ("builtin", "hetu"),
        ("builtin", "python"),
        ("openmpi4", "python"),
        ("mpich", "hetu"),
        ("manual", "python"),
    ],
)
@parametrize_layouts("host", "emulated", "cuda_ipc")
def test_sigint_terminates_a_waiting_job(layout, launcher, frontend):
    with Job(
        wait_for_sleeping_peer, 2, frontend, layout=layout, launcher=launcher, use_exec=True
    ) as job:
        job.wait_for_output("waiting", 2)
        time.sleep(0.6)
        start, first_process = time.monotonic(), job.processes[0]
        first_process.send_signal(signal.SIGINT)
        first_process.wait(10)
        assert time.monotonic() - start < 2, job.output
        assert first_process.returncode != 0 or launcher == "mpich"
    assert launcher != "manual" or "KeyboardInterrupt" in job.output


def time_out_before_peer_calls(rank, size):
    """A peer that calls after this rank's timeout must not write to this rank's array."""
    comm, array = ranks.create_group(), hetu_runtime.empty(100_000)
    array[:] = 1
    time.sleep(3.5 * rank)
    with pytest.raises(hetu_runtime.WaitTimeoutError):
        comm.all_reduce(array, array)
    time.sleep(3 * (1 - rank))
    assert (array == 1).all()


def test_nothing_is_written_after_a_call_has_failed():
    run_job(time_out_before_peer_calls, 2, env={"HETU_TIMEOUT": "2"})
