"""broadcast_object, all_gather_object, and the NCCLBackend class."""

import os
import pickle
import threading
from unittest.mock import Mock

import numpy as np
import pytest

from hetu_runtime import UnavailableError, _native
from hetu_runtime.distributed import NCCLBackend, ProcessGroup
from support import ranks
from support.job import run_job
from support.layouts import parametrize_layouts


def check_objects(rank, size):
    comm = ranks.create_group()
    values = [{"rank": peer, "payload": b"x" * 70_000 * peer} for peer in range(size)]
    assert comm.all_gather_object(values[rank]) == values
    for root in range(size):
        unused = threading.Lock()
        assert comm.broadcast_object(values[rank] if rank == root else unused, root) == values[root]
    assert comm.broadcast_object() is None

    value = threading.Lock() if rank == 1 else rank
    error, pattern = (TypeError, "") if rank == 1 else (pickle.PicklingError, "rank 1 cannot .*")
    for call in comm.all_gather_object, lambda value: comm.broadcast_object(value, 1):
        with pytest.raises(error, match=f"{pattern}cannot pickle '_thread.lock'"):
            call(value)
    with pytest.raises(ValueError, match=f"root {size}"):
        comm.broadcast_object(1, size)
    with pytest.raises(ValueError, match="group"), comm.group():
        comm.all_gather_object(1)
    assert comm.all_gather_object(rank) == list(range(size))


@parametrize_layouts("host", "multi_host")
def test_objects_reach_every_rank_and_a_pickling_error_does_too(layout):
    run_job(check_objects, 3, layout=layout)


def check_objects_between_hosts_without_mpi(rank, size):
    if ranks.config["layout"] == "emulated":
        # Emulated GPUs use the host's transports, so they need a mock of their absence.
        _native.try_run_collective = Mock(side_effect=UnavailableError)
    else:
        os.environ["HETU_HOST_ID"] = f"host{rank}"
    if ranks.uses_gpu():
        return check_objects(rank, size)
    with pytest.raises(UnavailableError):
        ranks.create_group(backend="host").all_gather_object(rank)


@parametrize_layouts("host", "emulated", "nccl")
def test_objects_cross_hosts_through_the_gpus_without_mpi(layout):
    run_job(check_objects_between_hosts_without_mpi, 3, layout=layout)


def check_nccl_backend(rank, size):
    with NCCLBackend(size, rank, "127.0.0.1", ranks.config["port"]) as backend:
        assert isinstance(backend, ProcessGroup)
        array = np.ones(2)
        backend.all_reduce(array, array)
    assert array.tolist() == [2, 2]


def test_nccl_backend_has_the_constructor_of_cupy():
    run_job(check_nccl_backend, 2, launcher="manual")
