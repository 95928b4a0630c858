"""`hetu-runtime run`, and its rendezvous store."""

import contextlib
import json
import os
import random
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest

from support import ranks
from support.job import Job, run_job
from support.paths import CLI
from support.process import Process, run_command


def launch_script(script, size=3):
    return run_command([CLI, "run", "-n", size, "sh", "-c", script])


def test_first_failure_determines_the_exit_status():
    status, output = launch_script("case $HETU_RANK in 1) exit 7;; 2) sleep 0.5; exit 9;; esac")
    assert (status, output) == (7, "hetu-runtime: rank 1 has exited with status 7\n")
    assert launch_script("kill -SEGV $$", 1)[0] == 128 + signal.SIGSEGV
    assert launch_script("true") == (0, "")


def list_affinities(rank_count, *options):
    script = "import os; os.write(1, b'%a\\n' % sorted(os.sched_getaffinity(0)))"
    command = [CLI, "run", "-n", rank_count, *options, sys.executable, "-S", "-c", script]
    status, output = run_command(command)
    assert status == 0, output
    return [json.loads(line) for line in output.splitlines()]


def test_ranks_get_their_own_cores_only_if_there_are_enough():
    cpus = sorted(os.sched_getaffinity(0))
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    core_count = len({Path(topology.format(cpu)).read_text() for cpu in cpus})
    for options, min_core_count in [([], 4), (["--bind-to", "core"], 2)]:
        first, second = list_affinities(2, *options)
        if core_count >= min_core_count:
            assert sorted(first + second) == cpus
        else:
            assert first == second == cpus
    assert list_affinities(2, "--bind-to", "none") == [cpus] * 2
    assert list_affinities(core_count + 1, "--bind-to", "core") == [cpus] * (core_count + 1)


def test_command_that_cannot_start_is_reported():
    status, output = run_command([CLI, "run", "-n", "2", "no-such-program"])
    assert status == 1 and "starting no-such-program: No such file" in output


@pytest.mark.parametrize("target", ["launcher", "supervisor"])
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_no_process_outlives_the_launcher(target, signal_number):
    script = 'trap "" TERM HUP; setsid sleep 60 & sleep 60 & wait'
    # After SIGKILL the default grace period must not apply.
    grace_period = 0.3 if signal_number == signal.SIGTERM else 30
    command = [CLI, "run", "-n", 2, "--grace-period", grace_period]
    with contextlib.closing(launcher := Process([*command, "sh", "-c", script])):
        root, deadline = psutil.Process(launcher.pid), time.monotonic() + 20
        while len(descendants := root.children(recursive=True)) < 7:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        (root if target == "launcher" else root.children()[0]).send_signal(signal_number)
        assert launcher.wait(10) != 0
        _, alive = psutil.wait_procs(descendants, timeout=4)
        assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def join_after_invalid_clients(rank, size):
    host, port = os.environ["HETU_STORE"].split(":")
    address, rng, idle_clients = (host, int(port)), random.Random(rank), []
    assert host == "127.0.0.1"
    if rank == 1:
        idle_clients = [socket.create_connection(address) for _ in range(100)]
        invalid_requests = [b"GET / HTTP/1.0\r\n\r\n", b"\xff" * 4 + bytes(1 << 20), bytes(4)]
        invalid_requests += [
            bytes([length, 0, 0, 0]) + rng.randbytes(length) for length in range(200)
        ]
        for data in invalid_requests:
            with socket.create_connection(address) as client, contextlib.suppress(OSError):
                client.sendall(data)
        token, os.environ["HETU_TOKEN"] = os.environ["HETU_TOKEN"], "wrong"
        with pytest.raises(ValueError, match="HETU_TOKEN is not the job's"):
            ranks.create_group()
        os.environ["HETU_TOKEN"] = token
    ranks.create_group().barrier()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    for client in idle_clients:
        with client:
            assert client.recv(1) == b""


def test_store_rejects_unauthenticated_clients_and_closes_after_rendezvous():
    run_job(join_after_invalid_clients, 2)


def join_with_conflicting_arguments(rank, size):
    from hetu_runtime.distributed import init_process_group

    port = ranks.config["port"]
    if rank == 1:
        with pytest.raises(ValueError, match="the job has 2 ranks, not 3"):
            init_process_group(3, 1, port=port)
        with pytest.raises(RuntimeError, match="Address already in use"):
            init_process_group(2, 0, port=port)
    ranks.create_group().barrier()


def test_rank_of_another_job_is_rejected():
    run_job(join_with_conflicting_arguments, 2, launcher="manual")


def join_with_delayed_peer(rank, size):
    time.sleep(60 * rank)
    ranks.create_group()


def test_store_of_a_manual_launch_listens_on_loopback():
    env = {"HETU_WARN_AFTER": "0.2"}
    with Job(join_with_delayed_peer, 2, launcher="manual", env=env, use_exec=True) as job:
        job.wait_for_output("for rank 1 in initialization")
        connections = psutil.Process(job.processes[0].pid).net_connections()
        addresses = [entry.laddr.ip for entry in connections if entry.status == psutil.CONN_LISTEN]
        assert addresses == ["127.0.0.1"]


def launch_with_ignored_signal(signal_number, script):
    """Starts the launcher with `signal_number` ignored. `script` gets its pid as $LAUNCHER."""
    exec_code = (
        f"import os, signal, sys; signal.signal({int(signal_number)}, signal.SIG_IGN);"
        "os.environ['LAUNCHER'] = str(os.getpid()); os.execv(sys.argv[1], sys.argv[1:])"
    )
    return run_command([sys.executable, "-c", exec_code, CLI, "run", "-n", 1, "sh", "-c", script])


def test_rank_exit_is_detected_when_sigchld_was_ignored():
    assert launch_with_ignored_signal(signal.SIGCHLD, "exit 7")[0] == 7


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGINT, signal.SIGQUIT])
def test_ignored_signal_stays_ignored_as_under_nohup(signal_number):
    script = f"kill -{int(signal_number)} $LAUNCHER $PPID $$; sleep 0.2; echo alive"
    assert launch_with_ignored_signal(signal_number, script) == (0, "alive\n")


def test_filter_of_the_launcher_output_is_not_killed():
    script = '"$0" run -n 1 echo final line > >(sleep 0.3; cat)'
    assert run_command(["bash", "-c", f"({script}) | cat", CLI]) == (0, "final line\n")
