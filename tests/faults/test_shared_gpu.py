"""Ranks that share a GPU: the abort protocol, buffered sends, and the cache of IPC mappings."""

import ctypes
import threading
import time

import numpy as np
import pytest

import hetu_runtime
from support import c_api, ranks
from support.abi import NDArray
from support.job import run_job
from support.layouts import parametrize_layouts
from support.requirements import skip_without_modules

MIB = 1 << 20
#: The number of messages that two to four ranks can queue for each peer.
MESSAGE_LIMIT = 4096
parametrize_shared_gpu_layouts = parametrize_layouts("emulated", "cuda_ipc")


def create_array(value, count=1000):
    return NDArray(np.full(count, value, np.int32), ranks.get_device())


def run_with_timeout_on_rank_0(body, *arguments, layout):
    # The timeout also applies to initialization, which is slower on a real GPU.
    timeout = "8" if layout == "cuda_ipc" else "4"
    run_job(body, 2, *arguments, layout=layout, rank_env={0: {"HETU_TIMEOUT": timeout}})


class WatchdogPause:
    """Blocks the watchdog threads of stalled calls inside the interrupt check."""

    def __init__(self):
        self.resumed = threading.Event()
        self.callback = ctypes.CFUNCTYPE(ctypes.c_int)(self.block_watchdog)
        self.set_check(self.callback)

    def block_watchdog(self):
        if threading.current_thread() is not threading.main_thread():
            self.resumed.wait()
        return 0

    @staticmethod
    def set_check(callback):
        c_api.lib.hetu_set_interrupt_check(callback)

    def resume(self):
        self.set_check(None)
        self.resumed.set()


def abort_before_the_call_starts(rank, size, kind, launcher_rank):
    control = ranks.create_group()
    array, token = create_array(rank + 1), create_array(0)
    control.all_reduce(token, token)
    control.synchronize()
    comm = ranks.create_group()
    calls = {
        "all_reduce": lambda: comm.all_reduce(array, array),
        "broadcast": lambda: comm.broadcast(array, 1),
        "message": lambda: comm.send(array, 0) if rank else comm.recv(array, 1),
    }
    comm.all_reduce(token, token)
    comm.synchronize()
    if rank == 1:
        pause = WatchdogPause()
        control.recv(token, 0)  # stalls the stream until rank 0 has failed
    for posting_rank in (1 - launcher_rank, launcher_rank):
        if rank == posting_rank:
            calls[kind]()
        control.barrier()

    if rank == 0:
        with pytest.raises(hetu_runtime.WaitTimeoutError):
            comm.synchronize()
        assert (array.get() == 1).all()
        array.set(np.full(1000, 7, np.int32))
        control.send(token, 1)
        control.barrier()
    else:
        reader = threading.Thread(target=array.get)
        control.barrier()
        reader.start()
        reader.join(1)
        is_stream_blocked = reader.is_alive()
        with pytest.raises(hetu_runtime.CommError):
            pause.resume()
            comm.synchronize()
        reader.join()
        # A buffered send does not wait for its receiver.
        assert is_stream_blocked == (kind != "message")
        assert (array.get() == 2).all()
    control.barrier()
    assert (array.get() == [7, 2][rank]).all()


@pytest.mark.parametrize(
    ("kind", "launcher_rank"),
    [("all_reduce", 0), ("all_reduce", 1), ("broadcast", 1), ("message", 0)],
)
@parametrize_shared_gpu_layouts
def test_aborted_call_writes_nothing_and_only_its_owner_releases_a_stream(
    layout, kind, launcher_rank
):
    run_with_timeout_on_rank_0(abort_before_the_call_starts, kind, launcher_rank, layout=layout)


def abort_with_staged_output(rank, size):
    control = ranks.create_group()
    control.barrier()
    comm, values = ranks.create_group(), np.full(1000, rank + 1, np.int32)
    # Peers cannot map numpy's memory, so the call goes through staging buffers.
    base = create_array(0)
    array = base.view(values.ctypes.data - base.address, values.shape, values.dtype)
    comm.all_reduce(array, array)
    base.get()
    assert (values == 3).all()
    if rank == 0:
        values[:] = 5
        with pytest.raises(hetu_runtime.WaitTimeoutError):
            comm.all_reduce(array, array)
            comm.synchronize()
        base.get()
        assert (values == 5).all()
    control.barrier()
    if rank == 1:
        with pytest.raises(hetu_runtime.CommError):
            comm.all_reduce(array, array)
            comm.synchronize()
        base.get()
        assert (values == 3).all()


def test_aborted_call_does_not_copy_its_staging_buffer_to_the_output():
    run_with_timeout_on_rank_0(abort_with_staged_output, layout="emulated")


def create_rows(values):
    """Returns an array of int32 `values`, and a view of each element."""
    array = NDArray(values.astype(np.int32), ranks.get_device())
    return array, [array.view(4 * index, (1,), array.dtype) for index in range(len(values))]


def send_up_to_the_limit(rank, size):
    comm, indices = ranks.create_group(), np.arange(MESSAGE_LIMIT + 1)
    array, rows = create_rows(indices * (rank == 0))
    if rank == 0:
        for row in rows[:-1]:
            comm.send(row, 1)
        comm.synchronize()
        comm.barrier()
        comm.send(rows[-1], 1)
    else:
        comm.barrier()
        time.sleep(2)
        for row in rows:
            comm.recv(row, 0)
        assert np.array_equal(array.get(), indices)


@parametrize_shared_gpu_layouts
def test_sends_are_buffered_up_to_the_limit_that_a_stall_reports(layout):
    output = run_job(send_up_to_the_limit, 2, layout=layout, env={"HETU_WARN_AFTER": "0.5"})
    assert f"limit of {MESSAGE_LIMIT} queued messages or 1 GiB" in output


def stop_with_buffered_sends(rank, size):
    comm, array = ranks.create_group(), create_array(5 * (rank == 0))
    if rank == 0:
        comm.send(array, 1)  # never received
        comm.send(array, 2)
        comm.stop()
    elif rank == 2:
        time.sleep(1.5)
        comm.recv(array, 0)
        comm.synchronize()
        assert (array.get() == 5).all()


@parametrize_shared_gpu_layouts
def test_buffered_send_survives_stop_although_another_is_never_received(layout):
    run_job(stop_with_buffered_sends, 3, layout=layout)


def exchange_more_than_the_limit(rank, size):
    comms, message_count = [ranks.create_group(), ranks.create_group()], MESSAGE_LIMIT + 100
    indices = np.arange(2 * message_count)
    _, sent_rows = create_rows(2 * indices + rank)
    received, received_rows = create_rows(0 * indices)
    with comms[0].group():
        for method, rows in [("send", sent_rows), ("recv", received_rows)]:
            for index, row in enumerate(rows):
                getattr(comms[index % 2], method)(row, 1 - rank)
    assert np.array_equal(received.get(), 2 * indices + 1 - rank)


@parametrize_shared_gpu_layouts
def test_group_larger_than_the_queues_does_not_deadlock(layout):
    run_job(exchange_more_than_the_limit, 2, layout=layout)


def reduce_transient_tensors(rank, size):
    import torch

    comm = ranks.create_group()

    def reduce_and_free(byte_count):
        tensor = torch.ones(byte_count // 4, device="cuda")
        comm.all_reduce(tensor, tensor)
        assert tensor[-1].item() == size
        del tensor
        torch.cuda.empty_cache()

    def get_free_bytes():
        comm.barrier()
        free_bytes = torch.cuda.mem_get_info()[0]
        comm.barrier()
        return free_bytes

    reduce_and_free(MIB)
    initial_free_bytes = get_free_bytes()
    for byte_count, step_count in [(256 * MIB, 40), (initial_free_bytes // 8 // MIB * MIB, 12)]:
        held_bytes = []
        for _ in range(step_count):
            reduce_and_free(byte_count)
            held_bytes.append(initial_free_bytes - get_free_bytes())
        ranks.print_line(f"tensors of {byte_count // MIB} MiB: {max(held_bytes) // MIB} MiB held")
        assert max(held_bytes) <= 1024 * MIB + size * byte_count
    time.sleep(0.5)
    assert initial_free_bytes - get_free_bytes() < 128 * MIB


@pytest.mark.serial
@skip_without_modules("torch")
@parametrize_layouts("cuda_ipc")
def test_peer_mappings_of_freed_tensors_are_closed(layout):
    print(run_job(reduce_transient_tensors, 2, layout=layout))


def reduce_transient_expandable_tensors(rank, size):
    import torch

    comm, control = ranks.create_group(), ranks.create_group()
    byte_count, free_bytes = 256 * MIB, []
    for _ in range(10):
        tensor = torch.ones(byte_count // 4, device="cuda")
        # Peers map the memory that a rank uses repeatedly without launching the kernel itself.
        for step in range(8):
            for posting_rank in (step % 2, 1 - step % 2):
                if rank == posting_rank:
                    comm.all_reduce(tensor, tensor)
                control.barrier()
        assert tensor[-1].item() == size**8
        del tensor
        torch.cuda.empty_cache()
        comm.barrier()
        free_bytes.append(torch.cuda.mem_get_info()[0])
        comm.barrier()
    time.sleep(0.5)
    final_free_bytes = torch.cuda.mem_get_info()[0]
    comm.barrier()
    held_bytes = [final_free_bytes - sample for sample in free_bytes]
    ranks.print_line(f"MiB held: {[sample // MIB for sample in held_bytes]}")
    assert min(held_bytes) > -128 * MIB
    assert max(held_bytes) <= size * (1024 * MIB + byte_count)


@pytest.mark.serial
@skip_without_modules("torch")
@parametrize_layouts("cuda_ipc")
def test_peer_mappings_of_freed_expandable_segments_are_closed(layout):
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    print(run_job(reduce_transient_expandable_tensors, 2, layout=layout, env=env))
