"""Forks ranks from a process that has already imported pytest, numpy, and scipy or PyTorch.

These imports take far longer than most tests. The launcher starts `rank_proxy.py`, which sends its
environment, working directory and standard streams here, and exits with the status of its rank:

    launcher -> proxy <== Unix socket ==> monitor -> rank
                                  server -^

The server loads neither hetu-runtime nor MPI nor CUDA, so each rank initializes them itself.
Each pytest process starts one server on first use. The servers of PyTorch take seconds to start, so
all workers of pytest-xdist share them.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import marshal
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading

from support import ranks
from support.paths import PYTHON_DIRECTORY, ROOT
from support.process import Process
from support.pytorch import INTERPRETERS

PRELOADED_MODULES = [
    "ctypes",
    "ml_dtypes",
    "numpy.random",
    "numpy.testing",
    "numpy.typing",
    "psutil",
    "scipy.sparse",
    "support.job",
]
PRELOADED_TORCH_MODULES = [
    "support.job",
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
]
STANDARD_STREAM_COUNT = 3


@functools.cache
def get_proxy_command(torch_version=None):
    """Returns a command that takes the same argument as `ranks.py`."""
    if torch_version:
        socket_path = os.environ[f"HETU_TEST_FORK_SERVER_{torch_version}"]
    else:
        socket_path = start_server(sys.executable, PRELOADED_MODULES)
    return (sys.executable, "-I", "-S", ROOT / "tests/support/rank_proxy.py", socket_path)


def start_torch_servers():
    """Starts a server for each version of PyTorch, for this process and its later children."""
    # PyTorch finds the backend's entry points on this path. CUDA does not survive a fork.
    env = {"PYTHONPATH": f"{PYTHON_DIRECTORY}:{ROOT / 'tests'}", "CUDA_VISIBLE_DEVICES": ""}
    for version, interpreter in INTERPRETERS.items():
        if os.path.exists(interpreter):
            socket_path = start_server(interpreter, PRELOADED_TORCH_MODULES, env)
            os.environ[f"HETU_TEST_FORK_SERVER_{version}"] = socket_path


def start_server(interpreter, module_names, env=()):
    """Returns the socket path of a new server, which imports the modules at its first request."""
    # Only this user can access the directory, and so the socket.
    socket_path = os.path.join(tempfile.mkdtemp(prefix="hetu-tests-"), "fork_server")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(socket_path)
        listener.listen()
        command = [interpreter, "-P", __file__, listener.fileno(), *module_names]
        env = {"PYTHONPATH": str(ROOT / "tests"), **dict(env)}
        server = Process(command, env, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
    atexit.register(stop_server, server)
    return socket_path


def stop_server(server):
    server.communicate()
    server.close()
    sys.stderr.write(server.output)


def wait_for_request(listener):
    """Returns when `listener` has a connection. The server exits when its stdin is closed."""
    if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
        shutil.rmtree(os.path.dirname(listener.getsockname()))
        os._exit(0)


def preload_modules(module_names):
    """Imports the modules, and returns the environment variables that they set."""
    # Triton is for GPUs, and would report the frozen objects as leaks at exit.
    sys.modules["triton"] = None
    initial_environment = dict(os.environ)
    for module_name in module_names:
        importlib.import_module(module_name)
    # The ranks' garbage collectors would otherwise traverse, and so copy, the preloaded heap.
    gc.freeze()
    return dict(os.environ.items() - initial_environment.items())


def accept_and_fork(listener):
    """Returns a connection in each child."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        wait_for_request(listener)
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()


def monitor_rank(pid, connection):
    """Sends the rank's exit code to the proxy. Kills the rank if the proxy exits first."""

    def kill_on_disconnect():
        with contextlib.suppress(OSError):
            connection.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)

    # The rank does this too; the process group must exist before either of the two continues.
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)
    threading.Thread(target=kill_on_disconnect, daemon=True).start()
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        connection.sendall(b"%d" % exit_code)
    os._exit(0)


def fork_rank(connection, default_environment):
    """Returns the proxy's argument in the rank. The calling process becomes the monitor."""
    with connection:
        _, descriptors, _, _ = socket.recv_fds(connection, 1, STANDARD_STREAM_COUNT + 1)
        with connection.makefile("rb") as reader:
            directory, environment, config_json = marshal.load(reader)
        if pid := os.fork():
            monitor_rank(pid, connection)
    os.setpgid(0, 0)
    if "PMI_FD" in environment:
        environment["PMI_FD"] = str(descriptors.pop())
    for target, source in enumerate(descriptors):
        os.dup2(source, target)
        os.close(source)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(default_environment | environment)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    return config_json


if __name__ == "__main__":
    server_socket = socket.socket(fileno=int(sys.argv[1]))
    wait_for_request(server_socket)
    import_environment = preload_modules(sys.argv[2:])
    ranks.run_body(fork_rank(accept_and_fork(server_socket), import_environment))
