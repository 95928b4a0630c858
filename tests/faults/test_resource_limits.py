"""Jobs with limited memory, descriptors, CPUs or permissions."""

import multiprocessing
import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import hetu_runtime
from support import abi, ranks
from support.job import Job, run_expecting_failure, run_job
from support.layouts import parametrize_layouts
from support.requirements import skip_or_fail


def check_all_reduce(rank, size, count=5_000_000):
    comm = ranks.create_group()
    for array in (hetu_runtime.empty(count, np.float32), np.empty(count, np.float32)):
        array[:] = rank
        comm.all_reduce(array, array)
        assert (array == sum(range(size))).all()
    return comm


def require_unshare(*options):
    command = ["unshare", *options]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        skip_or_fail("needs permission to create namespaces")
    return command


def test_job_runs_with_a_full_dev_shm():
    fill_script = 'mount -t tmpfs -o size=64k none /dev/shm; ! cp /dev/zero /dev/shm/x && exec "$@"'
    run_job(check_all_reduce, 3, prefix=[*require_unshare("--mount"), "sh", "-c", fill_script, "-"])


def reduce_many_arrays(rank, size):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    comm = ranks.create_group()
    arrays = [hetu_runtime.empty(300 + (index % 100 == 0) * 300_000) for index in range(10_000)]
    for index, array in enumerate(arrays):
        array[:] = index
        comm.all_reduce(array, array)
    assert all(array[-1] == index * size for index, array in enumerate(arrays))


def test_ten_thousand_arrays_fit_the_descriptor_limit():
    run_job(reduce_many_arrays, 2)


def exhaust_address_space(rank, size):
    comm, arrays = check_all_reduce(rank, size), []
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(
        resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (200 << 20), hard_limit)
    )
    with pytest.raises(MemoryError, match=r"allocating \d+ bytes on the host"):
        while True:
            arrays.append(hetu_runtime.empty(8 << 20, np.uint8))
    arrays.clear()
    hetu_runtime.empty(150 << 20, np.uint8)[:] = 1  # fits only if the cache releases its memory
    comm.barrier()


def test_address_space_exhaustion_raises_and_releases_the_cache():
    run_job(exhaust_address_space, 2)


def exchange_under_address_space_limit(rank, size):
    """There is no room to map the peer's array."""
    count = 150 << 20
    sent, received = hetu_runtime.empty(count, np.uint8), np.empty(count, np.uint8)
    sent[:] = rank + 1
    ranks.create_group().barrier()
    limit = psutil.Process().memory_info().vms + (60 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    comm, counts = ranks.create_group(), [count * (peer != rank) for peer in range(size)]
    for call in (
        lambda: comm.send_recv(sent, received, 1 - rank),
        lambda: comm.all_to_all_uneven(sent, received, counts, counts),
    ):
        received[:] = 0
        call()
        assert received.min() == received.max() == 2 - rank


def test_large_messages_fit_a_limited_address_space():
    run_job(exchange_under_address_space_limit, 2, env={"MALLOC_ARENA_MAX": "1"})


def exceed_cgroup_limit(rank, size):
    check_all_reduce(rank, size)
    with pytest.raises(MemoryError, match="bytes available"):
        hetu_runtime.empty(1 << 30, np.uint8)


def test_cgroup_limits_are_respected():
    """The job sees a mock cgroup tree with limits of 512 MiB and one CPU."""
    files = {"memory.max": 512 << 20, "memory.current": 0, "cpu.max": "100000 100000"}
    files |= {"memory/memory.limit_in_bytes": 512 << 20, "memory/memory.usage_in_bytes": 0}
    files |= {"cpu/cpu.cfs_quota_us": 100_000, "cpu/cpu.cfs_period_us": 100_000}
    steps = ["mount -t tmpfs none /sys/fs/cgroup", "mkdir /sys/fs/cgroup/cpu /sys/fs/cgroup/memory"]
    steps += [f"echo {value} > /sys/fs/cgroup/{name}" for name, value in files.items()]
    prefix = [*require_unshare("--mount"), "sh", "-c", " && ".join([*steps, 'exec "$@"']), "-"]
    assert "(wait policy: Sleep)" in run_job(
        exceed_cgroup_limit, 2, prefix=prefix, env={"HETU_LOG": "info"}
    )


def test_ranks_on_one_core_yield():
    output = run_job(check_all_reduce, 3, prefix=["taskset", "-c", "0"], env={"HETU_LOG": "INFO "})
    assert output.count("(wait policy: Yield)") == 3


def reduce_with_foreign_arena(rank, size):
    """Changes the owner of the last rank's arena."""
    hetu_runtime.empty(1)
    if rank == size - 1:
        for descriptor in Path("/proc/self/fd").iterdir():
            if "memfd:hetu" in os.path.realpath(descriptor):
                assert descriptor.stat().st_mode & 0o777 == 0o600
                os.chown(descriptor, 65534, 65534)
    check_all_reduce(rank, size)


def test_ranks_that_cannot_share_memory_fall_back_to_mpi_or_report_the_cause():
    if os.geteuid():
        skip_or_fail("needs root, to change the owner of a rank's arena")
    output = run_job(reduce_with_foreign_arena, 3, launcher="mpi", env={"HETU_LOG": "info"})
    assert output.count("MPI between 3 nodes") == 3
    output = run_expecting_failure(reduce_with_foreign_arena, 3)
    assert output.count("belongs to another user), so host arrays need MPI") == 3


def allocate_and_sleep(rank, size):
    comm = check_all_reduce(rank, size)
    ranks.print_line("allocated")
    time.sleep(60)
    comm.stop()


def test_killed_ranks_leave_no_files(tmp_path):
    before = set(os.listdir("/dev/shm"))
    with Job(
        allocate_and_sleep, 3, launcher="manual", env={"TMPDIR": str(tmp_path)}, use_exec=True
    ) as job:
        job.wait_for_output("allocated", 3)
        maps = [Path(f"/proc/{process.pid}/maps").read_text() for process in job.processes]
        shared_mappings = [line for text in maps for line in text.splitlines() if " rw-s " in line]
        for process in job.processes:
            process.send_signal(signal.SIGKILL)
        job.wait()
    # The kernel frees a memfd when the last process that uses it exits.
    assert shared_mappings
    assert all(line.endswith("/memfd:hetu (deleted)") for line in shared_mappings)
    assert not os.listdir(tmp_path)
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "hetu" in name]


def measure_waiting_cpu_time(rank, size):
    comm, array = ranks.create_group(), abi.create_floats([1], ranks.get_device())
    comm.barrier()
    time.sleep(3 * rank)
    start = time.process_time()
    comm.recv(array, 1) if rank == 0 else comm.send(array, 0)
    comm.synchronize()
    time.sleep(3 * rank)
    comm.barrier()
    assert rank == 1 or time.process_time() - start < 6 * 0.01


@pytest.mark.serial
@parametrize_layouts("host", "multi_host", "cuda_ipc")
def test_waiting_rank_uses_under_one_percent_of_a_core(layout):
    run_job(measure_waiting_cpu_time, 2, layout=layout)


def run_pool_worker(_):
    comm, array = run_pool_worker.inherited
    with pytest.raises(ValueError, match="forked process"):
        comm.all_reduce(array, array)
    comm.stop()
    inherited_value, array[:] = array[0], -1
    return inherited_value


def use_process_pool(rank, size):
    comm, array = ranks.create_group(), hetu_runtime.empty(100_000)
    array[:] = 1
    run_pool_worker.inherited = (comm, array)
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        assert pool.map(run_pool_worker, range(2), chunksize=1) == [1, 1]
    comm.all_reduce(array, array)
    assert (array == size).all()


@parametrize_layouts("host", "multi_host", "emulated")
def test_multiprocessing_works_after_initialization(layout):
    run_job(use_process_pool, 2, layout=layout)
