"""Rank 1 is paused just before it writes to rank 0's output, and resumes after rank 0's error."""

import contextlib
import ctypes
import mmap
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import hetu_runtime
from support import arena, ranks
from support.job import Job, run_job
from support.process import compile_library

COUNT = 120_001  # not a whole number of pages


@pytest.fixture(scope="module")
def pause_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("pause") / "pause_on_write.so"
    return str(compile_library(Path(__file__).with_name("pause_on_write.c").read_text(), path))


def create_array(shape, value):
    array = hetu_runtime.empty(shape, np.int32)
    array[...] = value
    return array


class PausedWriter:
    def __init__(self, library_path):
        self.world, self.library = ranks.create_group(), ctypes.CDLL(library_path)
        self.library.pause_on_write.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        table = np.zeros((self.world.size, 2), np.int64)
        self.world.all_gather(np.array([os.getpid(), arena.get_arena_inode()]), table, 2)
        self.writer, self.target_inode = psutil.Process(int(table[1, 0])), table[0, 1]

    def arm_pause(self):
        """An earlier call must have mapped rank 0's output."""
        for mapping in arena.list_memfd_mappings():
            if self.world.rank == 1 and mapping.inode == self.target_inode:
                assert self.library.pause_on_write(mapping.start, mapping.end - mapping.start) == 0

    def run_when_paused(self, action):
        def wait_and_run():
            while self.writer.status() != psutil.STATUS_STOPPED:
                time.sleep(0.01)
            self.fault_time = time.monotonic()
            action()

        threading.Thread(target=wait_and_run, daemon=True).start()

    def resume_writer(self):
        self.writer.send_signal(signal.SIGCONT)


def interrupt_main_thread():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def prepare_call(comm, name):
    """Returns the call, and its preallocated outputs."""
    array, table = create_array(COUNT, 1), create_array((comm.size, COUNT), 1)
    if name == "sparse":
        values = np.ones((COUNT // 8, 8), np.float32)
        rows = hetu_runtime.IndexedSlices(np.arange(len(values)), values, values.shape)
        return lambda: comm.all_reduce(rows, hetu_runtime.IndexedSlices()), []
    if name == "staged_peer":
        array = np.ones(COUNT, np.int32) if comm.rank == 2 else array
    call = {
        "all_reduce": lambda: comm.all_reduce(array, array),
        "staged_peer": lambda: comm.all_reduce(array, array),
        "reduce": lambda: comm.reduce(array, table[0]),
        "broadcast": lambda: comm.broadcast(array, 2),
        "gather": lambda: comm.gather(array, table),
        "all_gather": lambda: comm.all_gather(array, table, COUNT),
        "list": lambda: comm.all_reduce([array, *table], [array, *table]),
    }[name]
    return call, [array, table]


def interrupt_each_collective(rank, size, library_path):
    fault = PausedWriter(library_path)
    names = ["all_reduce", "staged_peer", "reduce", "broadcast", "gather", "all_gather", "list"]
    for name in [*names, "sparse"]:
        comm = fault.world.split(0)
        call, outputs = prepare_call(comm, name)
        call()
        fault.arm_pause()
        if rank == 0:
            fault.run_when_paused(interrupt_main_thread)
        with pytest.raises(KeyboardInterrupt if rank == 0 else hetu_runtime.PeerError):
            call()
        if rank == 0:
            outputs += [create_array(COUNT * scale // 8, 0) for scale in (1, 2, 8, 24) * 4]
            for output in outputs:
                output[...] = -7
            fault.resume_writer()
        fault.world.barrier()
        assert rank > 0 or all((output == -7).all() for output in outputs), name
        if name != "sparse":
            outputs[0][...] = rank
            fault.world.all_reduce(outputs[0], outputs[0])
            assert (outputs[0] == sum(range(size))).all(), name


def test_no_output_changes_after_an_interrupt(pause_library):
    run_job(interrupt_each_collective, 3, pause_library)


def interrupt_call_on_copy_on_write_buffer(rank, size, library_path):
    fault, buffer = PausedWriter(library_path), arena.create_copy_on_write_buffer(4 * COUNT, 1)
    comm = fault.world.split(0)
    comm.all_reduce(buffer, buffer)
    fault.arm_pause()
    if rank == 0:
        fault.run_when_paused(interrupt_main_thread)
    with pytest.raises(KeyboardInterrupt if rank == 0 else hetu_runtime.PeerError):
        comm.all_reduce(buffer, buffer)

    def check_unchanged():
        assert rank > 0 or (buffer == -7).all()

    if rank == 0:
        buffer[:] = -7
    with arena.fork_paused_child(check_unchanged):
        if rank == 0:
            fault.resume_writer()
        fault.world.barrier()
        check_unchanged()
        buffer[:] = rank
        fault.world.all_reduce(buffer, buffer)
    assert (buffer == sum(range(size))).all()
    assert arena.find_shared_mapping(buffer.ctypes.data).end >= buffer.ctypes.data + buffer.nbytes


def test_copy_on_write_buffer_is_shared_again_after_an_interrupt(pause_library):
    run_job(interrupt_call_on_copy_on_write_buffer, 3, pause_library)


def reallocate_after_failure(rank, size, library_path, cause):
    fault = PausedWriter(library_path)
    comm = fault.world
    before, array, after = create_array(10, 5), create_array(COUNT, 1), create_array(10, 6)
    comm.all_reduce(array, array)
    fault.arm_pause()
    is_failing_rank = rank == 2 and cause == "exit"
    if rank != 1:
        fault.run_when_paused(lambda: is_failing_rank and os._exit(0))
    with pytest.raises((hetu_runtime.PeerError, TimeoutError)):
        comm.all_reduce(array, array)
    if rank == 0:
        assert time.monotonic() - fault.fault_time < 2 + 3 * (cause == "timeout")
        assert (array[COUNT // 3 + 100 : COUNT // 3 * 2 - 100] == size).all()
        assert (before == 5).all() and (after == 6).all()
        del before, array, after
        arrays = [create_array(COUNT, -7) for _ in range(8)]
        fault.resume_writer()
        while fault.writer.is_running() and fault.writer.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        assert all((array == -7).all() for array in arrays)
    ranks.print_line("checked", rank)
    os._exit(0)


@pytest.mark.serial
@pytest.mark.parametrize("cause", ["exit", "timeout"])
def test_memory_is_not_reused_while_a_paused_peer_may_write(pause_library, cause):
    env = {"HETU_TIMEOUT": "3"} if cause == "timeout" else {}
    with Job(reallocate_after_failure, 3, pause_library, cause, launcher="manual", env=env) as job:
        assert job.wait() == [0, 0, 0], job.output
    assert "checked 0" in job.output and "checked 1" in job.output, job.output


def share_page_between_calls(rank, size, library_path):
    fault = PausedWriter(library_path)
    # Rank 1 is last in `failing`, so it writes the end of `head`, whose page also holds `tail`.
    failing, concurrent = fault.world.split(0, int(rank == 1)), fault.world.split(rank // 2)
    array = create_array(COUNT + 600, rank)
    head, tail, errors = array[:COUNT], array[COUNT:], []
    failing.all_reduce(head, head)

    def run_concurrent_call():
        try:
            concurrent.all_reduce(tail, tail)
        except hetu_runtime.PeerError as error:
            errors.append(str(error))

    thread = threading.Thread(target=run_concurrent_call)
    fault.arm_pause()
    if rank == 0:
        thread.start()
    elif rank == 2:
        fault.run_when_paused(interrupt_main_thread)
    with pytest.raises(KeyboardInterrupt if rank == 2 else hetu_runtime.PeerError):
        failing.all_reduce(head, head)
    if rank == 0:
        fault.resume_writer()
        thread.join()
    elif rank == 1:
        run_concurrent_call()
    if errors:
        assert "shares a memory page" in errors[0]
    else:
        assert rank == 2 or (tail == 1).all()
    fault.world.barrier()
    with contextlib.suppress(hetu_runtime.PeerError):
        concurrent.stop()


def test_concurrent_call_on_a_detached_page_is_correct_or_fails(pause_library):
    run_job(share_page_between_calls, 3, pause_library)


def pause_inside_chain(rank, size, library_path):
    """Each rank in turn stops at its first write to the middle of its own, private output."""
    fault, count = PausedWriter(library_path), 3_000_000
    pids = fault.world.all_gather_object(os.getpid())
    for paused_rank in (0, 2, size - 1):
        comm = ranks.create_group(timeout=3)
        output = np.frombuffer(mmap.mmap(-1, 4 * count), np.int32)
        if rank == paused_rank:
            assert fault.library.pause_on_write(output.ctypes.data + (4 << 20), mmap.PAGESIZE) == 0
        with pytest.raises(hetu_runtime.WaitTimeoutError, match=f"for rank {paused_rank} in all_r"):
            comm.all_reduce(np.ones(count, np.int32), output)
        if rank == 1:
            os.kill(pids[paused_rank], signal.SIGCONT)
        fault.world.barrier()


@pytest.mark.timing
def test_timeout_inside_a_chained_reduction_names_the_paused_rank(pause_library):
    run_job(pause_inside_chain, 4, pause_library)
