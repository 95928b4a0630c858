"""Installed libraries with a foreign array library, with later Hetu, and with the package."""

import ctypes
import importlib
import os
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.hetu_trees import ARRAY_LIBRARY, copy_hetu, run_install
from support.job import run_job
from support.layouts import parametrize_layouts
from support.process import compile_library
from support.ranks import config

COUNT = 6000


def add_foreign_arrays(tree):
    source = Path(__file__).with_name("foreign_arrays.c").read_text()
    compile_library(source, tree / "build/lib" / ARRAY_LIBRARY)


def create_values(rank):
    return np.arange(COUNT, dtype=np.float32) % 7 + rank


def compute_total(size):
    return sum(map(create_values, range(size)))


def check_nccl_comm(size):
    from hetu.communicator.nccl_comm import nccl_communicator

    from hetu import ndarray

    comm = nccl_communicator(list(range(size)), size)
    comm._create_streams()
    comm._init_NCCL()
    arrays = [ndarray.array(create_values(gpu), ndarray.gpu(gpu)) for gpu in range(size)]
    comm.All_Reduce_Ndarray(arrays, arrays)
    comm._stream_sync()
    for array in arrays:
        assert_array_equal(array.asnumpy(), compute_total(size))
    comm._destroy_NCCL_comms()
    comm._destroy_streams()


def reduce_foreign_arrays(rank, size):
    from hetu.communicator.mpi_comm import mpi_communicator

    from hetu import _base, ndarray

    assert ctypes.c_int.in_dll(_base._LIB, "foreign_arrays").value == 1
    array = ndarray.array(create_values(rank), ndarray.cpu(0))
    mpi_communicator().allReduce(array)
    assert_array_equal(array.asnumpy(), compute_total(size))
    check_nccl_comm(size)


@parametrize_layouts("emulated", "cuda_ipc")
def test_comm_only_works_on_foreign_arrays(tmp_path, layout):
    add_foreign_arrays(copy_hetu(tmp_path))
    run_install(tmp_path, "--comm-only")
    run_job(reduce_foreign_arrays, 3, layout=layout, python_path=[tmp_path / "python"])


def check_later_communicators(rank, size):
    # Hetu imports it for configuration files, of which there are none here.
    sys.modules.setdefault("yaml", types.ModuleType("yaml"))
    reduce_foreign_arrays(rank, size)
    from hetu.communicator import mpi_nccl_comm as module
    from hetu.context import DeviceGroup

    from hetu import ndarray

    f32, ops, last_rank = module.ncclDataType_t.ncclFloat32, module.ncclRedOp_t, size - 1
    world = module.mpi_communicator()
    assert [world.getRankFromDevice("localhost", i) for i in range(size)] == list(range(size))
    payload = ctypes.c_int64(rank)
    world.MPI_Broadcast(ctypes.byref(payload), 8, last_rank)
    assert payload.value == last_rank

    # A foreign copy cannot wait for an emulated stream.
    ctx = ndarray.cpu(0) if config["layout"] == "emulated" else ndarray.gpu(rank)
    comm, source = world.ncclInit(), ndarray.array(create_values(rank), ctx)

    def run_call(method, count, *arguments):
        target = ndarray.empty((count,), ctx)
        method(source, target, *arguments)
        return target.asnumpy()

    all_values, chunk_size = np.array([create_values(peer) for peer in range(size)]), COUNT // size
    chunk = slice(rank * chunk_size, (rank + 1) * chunk_size)
    assert_array_equal(
        run_call(comm.dlarrayNcclAllReduce, COUNT, f32, ops.ncclAvg), all_values.mean(0)
    )
    assert_array_equal(
        run_call(comm.dlarrayBroadcast, COUNT, f32, last_rank), create_values(last_rank)
    )
    assert_array_equal(run_call(comm.dlarrayAllGather, COUNT * size, f32), all_values.ravel())
    assert_array_equal(
        run_call(comm.dlarrayReduceScatter, chunk_size, f32, ops.ncclSum),
        compute_total(size)[chunk],
    )
    assert_array_equal(run_call(comm.dlarrayAllToAll, COUNT, f32), all_values[:, chunk].ravel())
    reduced = run_call(comm.dlarrayNcclReduce, COUNT, last_rank)
    assert rank != last_rank or np.array_equal(reduced, compute_total(size))

    received = ndarray.empty((COUNT,), ctx)
    module.GroupStart()
    comm.dlarrayRecv(received, f32, (rank - 1) % size)
    comm.dlarraySend(source, f32, (rank + 1) % size)
    module.GroupEnd()
    assert_array_equal(received.asnumpy(), all_values[rank - 1])

    for members in [DeviceGroup([ndarray.gpu(last_rank), ndarray.gpu(0)]), (last_rank, 0)]:
        if rank in (last_rank, 0):
            pair = world.ncclGroupInit(members)
            assert_array_equal(
                run_call(pair.dlarrayBroadcast, COUNT, f32, 0), create_values(last_rank)
            )


@parametrize_layouts("emulated", "cuda_ipc", "nccl")
def test_later_hetu_gets_working_communicators(tmp_path, layout):
    if not os.environ.get("HETU_LATER_SRC", "").strip():
        pytest.skip("needs a full Hetu checkout at a1cb1bc as HETU_LATER_SRC")
    add_foreign_arrays(copy_hetu(tmp_path, "HETU_LATER_SRC"))
    assert "modulo 1000003" in run_install(tmp_path, "--comm-only")
    run_job(
        check_later_communicators,
        2 if layout == "nccl" else 3,
        layout=layout,
        python_path=[tmp_path / "python"],
    )


def use_hetu_and_package(rank, size, first):
    importlib.import_module(first)
    from hetu.communicator.mpi_comm import mpi_communicator
    from hetu.communicator.nccl_comm import nccl_communicator

    from hetu import ndarray
    from hetu_runtime.distributed import init_process_group
    from support import c_api

    host_array, gpu_array = (
        ndarray.array(create_values(rank), context)
        for context in (ndarray.cpu(0), ndarray.gpu(rank))
    )
    mpi_communicator().allReduce(host_array)
    init_process_group(device=rank).all_reduce(gpu_array, gpu_array)
    assert_array_equal([host_array.asnumpy(), gpu_array.asnumpy()], [compute_total(size)] * 2)
    check_nccl_comm(size)

    # One copy of the library can destroy the other's communicator only if they share their state.
    comm = nccl_communicator([0], 1)
    comm._init_NCCL()
    c_api.lib.finish_NCCL(comm.comms, 1)


@pytest.mark.parametrize("first", ["hetu_runtime", "hetu.ndarray"])
@parametrize_layouts("emulated", "cuda_ipc")
def test_hetu_and_the_package_share_their_state(tmp_path, layout, first):
    run_install(copy_hetu(tmp_path))
    run_job(use_hetu_and_package, 2, first, layout=layout, python_path=[tmp_path / "python"])


#: Like Hetu's libps.so, it is not linked to the array library, and waits on its own thread.
EVENT_CLIENT_SOURCE = """
#include <pthread.h>
int DLEventSync(void *event);
static void *sync_event(void *event) { return (void *)(long)DLEventSync(event); }
int sync_in_thread(void *event) {
    pthread_t thread;
    void *status;
    return pthread_create(&thread, 0, sync_event, event) || pthread_join(thread, &status) || status;
}
"""


def sync_event_from_client(rank, size, client_path):
    from hetu import ndarray, stream

    queue = stream.create_stream_handle(ndarray.gpu(0))
    event = stream.create_event_handle(ndarray.gpu(0))
    event.record(queue)
    assert ctypes.CDLL(client_path).sync_in_thread(event.handle) == 0


@parametrize_layouts("emulated", "cuda_ipc")
def test_parameter_server_library_can_wait_for_an_event(tmp_path, layout):
    client = compile_library(EVENT_CLIENT_SOURCE, tmp_path / "build/lib/libps.so", "-pthread")
    run_install(copy_hetu(tmp_path))
    run_job(
        sync_event_from_client, 1, str(client), layout=layout, python_path=[tmp_path / "python"]
    )
