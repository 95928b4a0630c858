"""Ranks that share a GPU, on memory that CUDA IPC cannot export: virtual memory and pools."""

import ctypes
import os
import resource
import signal
import time
from ctypes import byref, c_int, c_size_t, c_uint64
from functools import cache, partial

import numpy as np
import pytest
from graph_helpers import capture_all_reduce, create_array, wait_until

from support import ranks
from support.job import Job, run_job
from support.layouts import parametrize_layouts
from support.requirements import skip_without_modules

MIB = 1 << 20
BLOCK_BYTES = 2 * MIB
POSIX_FILE_DESCRIPTOR = 1
DEBUG_LOG = {"HETU_LOG": "debug"}

pytestmark = parametrize_layouts("cuda_ipc")


def call_driver(name, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


class VirtualMemory:
    """Consecutive blocks of physical memory on device 0."""

    def __init__(self, block_count, handle_types=POSIX_FILE_DESCRIPTOR):
        self.base_array, self.handle_types = create_array(), handle_types
        context, address, zero = ctypes.c_void_p(), c_uint64(), c_uint64(0)
        call_driver("cuDevicePrimaryCtxRetain", byref(context), 0)
        call_driver("cuCtxSetCurrent", context)
        byte_count = c_size_t(block_count * BLOCK_BYTES)
        call_driver("cuMemAddressReserve", byref(address), byte_count, zero, zero, zero)
        self.address = address.value
        for index in range(block_count):
            self.map_block(index)

    def get_block_range(self, index):
        return c_uint64(self.address + index * BLOCK_BYTES), c_size_t(BLOCK_BYTES)

    def map_block(self, index):
        # CUmemAllocationProp and CUmemAccessDesc for pinned, writable memory on device 0.
        properties, access = (c_int * 8)(1, self.handle_types, 1, 0), (c_int * 3)(1, 0, 3)
        handle, zero = c_uint64(), c_uint64(0)
        call_driver("cuMemCreate", byref(handle), c_size_t(BLOCK_BYTES), properties, zero)
        call_driver("cuMemMap", *self.get_block_range(index), zero, handle, zero)
        call_driver("cuMemSetAccess", *self.get_block_range(index), access, c_size_t(1))
        call_driver("cuMemRelease", handle)

    def unmap_block(self, index):
        call_driver("cuCtxSynchronize")
        call_driver("cuMemUnmap", *self.get_block_range(index))

    def create_view(self, offset, count):
        offset += self.address - self.base_array.address
        view = self.base_array.view(offset, (count,), np.dtype(np.float32))
        view.storage_shape = view.shape
        return view

    def create_boundary_view(self):
        """Returns an array of 1000 elements, of which half lie in each of the first two blocks."""
        return self.create_view(BLOCK_BYTES - 2000, 1000)


@cache
def get_control_group():
    """A group for barriers whose order relative to the other calls differs between the ranks."""
    return ranks.create_group()


def call_in_rank_order(comm, call, last_rank):
    """Calls `call` on all ranks. `last_rank` does so last, and thus launches the kernel."""
    control = get_control_group()
    if comm.rank != last_rank:
        call()
    control.barrier()
    if comm.rank == last_rank:
        call()


def check_all_reduces(comm, array, step_count=8):
    for step in range(step_count):
        values = np.arange(array.shape[0], dtype=np.float32) % 1000 + step
        array.set(values * (comm.rank + 1))
        call_in_rank_order(comm, lambda: comm.all_reduce(array, array), step % comm.size)
        assert np.array_equal(array.get(), values * sum(range(comm.size + 1)))


def count_mappings(output):
    return output.count("bytes of a peer's virtual memory")


def run_calls_across_blocks(rank, size):
    comm, memory = ranks.create_group(), VirtualMemory(6)
    check_all_reduces(comm, memory.create_view(BLOCK_BYTES - 52, BLOCK_BYTES // 4 + 77))
    block = memory.create_view(4 * BLOCK_BYTES - 8, 5)
    blocks = memory.create_view(5 * BLOCK_BYTES - 20, 5 * size)
    for step in range(8):
        block.set(np.full(5, step + rank, np.float32))
        call_in_rank_order(comm, lambda: comm.all_gather(block, blocks, 5), step % size)
        assert np.array_equal(blocks.get(), np.repeat(step + np.arange(size), 5))
        call_in_rank_order(comm, lambda: comm.broadcast(block, 1), step % size)
        assert (block.get() == step + 1).all()


def test_collectives_on_buffers_that_span_blocks(layout):
    output = run_job(run_calls_across_blocks, 3, layout=layout, env=DEBUG_LOG)
    assert count_mappings(output) >= 3 * 3 * 2, output


def exchange_large_messages(rank, size):
    # A send of this size is not buffered.
    comm, count = ranks.create_group(), 5 * MIB // 4
    array = VirtualMemory(3).create_view(12, count)
    for step in range(8):
        values = np.arange(count, dtype=np.float32) + step
        array.set(values * (rank == 0))
        transfer = [lambda: comm.send(array, 1), lambda: comm.recv(array, 0)][rank]
        call_in_rank_order(comm, transfer, step % size)
        assert np.array_equal(array.get(), values)


def test_messages_on_virtual_memory(layout):
    output = run_job(exchange_large_messages, 2, layout=layout, env=DEBUG_LOG)
    assert count_mappings(output) >= 2, output


def remap_between_calls(rank, size):
    comm, memory = ranks.create_group(), VirtualMemory(3)
    array = memory.create_view(BLOCK_BYTES - 8, BLOCK_BYTES // 4 + 4)
    for index in range(3):
        check_all_reduces(comm, array)
        memory.unmap_block(index)
        memory.map_block(index)
    check_all_reduces(comm, array)


def test_remapped_block_replaces_the_mappings_of_peers(layout):
    output = run_job(remap_between_calls, 2, layout=layout, env=DEBUG_LOG)
    assert count_mappings(output) >= 2 * 4, output


def remap_between_replays(rank, size):
    comm, memory = ranks.create_group(), VirtualMemory(2)
    array = memory.create_boundary_view()
    check_all_reduces(comm, array)
    graph = capture_all_reduce(comm, array)
    for step in range(3):
        array.set(np.full(1000, step + rank, np.float32))
        graph.run()
        assert (array.get() == 2 * step + 1).all()
        memory.unmap_block(step % 2)
        memory.map_block(step % 2)


def test_replay_uses_the_memory_that_is_mapped_at_that_time(layout):
    run_job(remap_between_replays, 2, layout=layout)


def stop_using_memory(rank, size, event):
    comm, memory = ranks.create_group(), VirtualMemory(2)
    array = memory.create_boundary_view()
    check_all_reduces(comm, array)
    comm.barrier()
    if rank == 1 and event == "unmap":
        memory.unmap_block(1)
        # With a queued call, the rank keeps offering memory that is merely idle.
        comm.recv(memory.base_array, 0)
    elif rank == 1 and event == "close":
        comm.stop()
    elif rank == 1 and event == "exit":
        os._exit(0)
    signal.pause()


@pytest.mark.parametrize("event", ["unmap", "close", "exit", "idle"])
def test_mappings_of_unused_memory_are_closed(layout, event):
    options = {"layout": layout, "env": DEBUG_LOG, "launcher": "manual"}
    with Job(stop_using_memory, 2, event, **options) as job:
        job.wait_for_output(f"unmapped {2 * BLOCK_BYTES} bytes", 1 + (event in ("close", "idle")))


def queue_calls_while_the_peer_is_paused(rank, size):
    comm, array = ranks.create_group(), VirtualMemory(2).create_boundary_view()
    check_all_reduces(comm, create_array(shape=1000), 2)
    pids = np.zeros(2, np.int64)
    comm.all_gather(np.array([os.getpid()]), pids, 1)

    def is_peer_paused():
        with open(f"/proc/{pids[1 - rank]}/stat") as file:
            return file.read().rpartition(") ")[2].startswith("T")

    def queue_calls(call_count):
        for _ in range(call_count):
            comm.all_reduce(array, array)

    array.set(np.ones(1000, np.float32))
    if rank == 1:
        queue_calls(3)
        os.kill(os.getpid(), signal.SIGSTOP)
        queue_calls(3)
    else:
        wait_until(is_peer_paused)
        # It launches three calls, and offers its memory in the others.
        queue_calls(6)
        assert is_peer_paused()
        os.kill(pids[1], signal.SIGCONT)
    assert (array.get() == 2**6).all()
    check_all_reduces(comm, array)


def test_calls_do_not_wait_for_a_paused_peer(layout):
    run_job(queue_calls_while_the_peer_is_paused, 2, layout=layout)


def map_memory_behind_a_stalled_stream(rank, size):
    comm, array = ranks.create_group(), VirtualMemory(2).create_boundary_view()
    check_all_reduces(comm, create_array(), size)
    array.set(np.ones(1000, np.float32))
    # The streams of ranks 0 and 1 wait for rank 2 while each maps the memory of the other.
    for posting_rank in (0, 1, 0, 1, 2, 2):
        if rank == posting_rank:
            comm.all_reduce(array, array)
            comm.all_reduce(array, array)
        get_control_group().barrier()
    assert (array.get() == size**4).all()


def test_mapping_does_not_wait_for_queued_work(layout):
    output = run_job(map_memory_behind_a_stalled_stream, 3, layout=layout, env=DEBUG_LOG)
    assert count_mappings(output) >= 2 * 2, output


def reduce_unexportable_memory(rank, size):
    check_all_reduces(ranks.create_group(), VirtualMemory(2, 0).create_boundary_view())


def test_memory_without_a_handle_type_is_staged(layout):
    output = run_job(reduce_unexportable_memory, 2, layout=layout, env=DEBUG_LOG)
    assert count_mappings(output) == 0


def receive_blocks_with_too_many_open_files(rank, size):
    comm, array = ranks.create_group(), VirtualMemory(2).create_boundary_view()
    check_all_reduces(comm, create_array(), 2)
    array.set(np.ones(1000, np.float32))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if rank == 0:
        # One descriptor is free, which suffices for the connection but not for the block.
        os.close(free_descriptor := os.dup(1))
        resource.setrlimit(resource.RLIMIT_NOFILE, (free_descriptor + 1, limits[1]))
    comm.barrier()
    for posting_rank in (1, 0):
        if rank == posting_rank:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            for _ in range(3):
                comm.all_reduce(array, array)
            time.sleep(0.5)
        get_control_group().barrier()
    assert (array.get() == 2**3).all()
    check_all_reduces(comm, array)


def test_memory_that_a_peer_fails_to_map_is_staged(layout):
    output = run_job(receive_blocks_with_too_many_open_files, 2, layout=layout, env=DEBUG_LOG)
    assert "cannot be mapped: too many open files" in output


def reduce_new_tensors(rank, size):
    import torch

    comm = ranks.create_group()
    for byte_count in [4096, 50 * MIB, 50 * MIB, 30 * MIB]:
        tensor = torch.empty(byte_count // 4, device="cuda")
        for step in range(8):
            tensor.fill_(step + rank)
            call_in_rank_order(comm, partial(comm.all_reduce, tensor, tensor), step % size)
            assert (tensor == 2 * step + 1).all()
        del tensor
        torch.cuda.empty_cache()


@skip_without_modules("torch")
@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_allocators_of_pytorch(layout, setting):
    env = DEBUG_LOG | {"PYTORCH_CUDA_ALLOC_CONF": setting}
    output = run_job(reduce_new_tensors, 2, layout=layout, env=env)
    assert (count_mappings(output) >= 2 * 4) == setting.startswith("expandable"), output
