"""Runs every benchmark that this machine supports. `make bench` calls it."""

import importlib.util
import os
import subprocess
import sys

from common import COMMAND, ENVIRONMENT, ROOT, find_mpiruns

if __name__ == "__main__":
    scripts = ["scaling"]
    if find_mpiruns():
        scripts = ["host", "overlap", "python_api", "hetu_classes", "sparse", *scripts]
    else:
        print("No mpirun was found, so there is no MPI baseline.", flush=True)
        subprocess.run([COMMAND, "run", "-n", "2", COMMAND, "bench"], check=True)
    if importlib.util.find_spec("torch"):
        scripts += ["torch_backend"]
        if importlib.util.find_spec("cupy"):
            scripts += ["gpu", "operators"]
    for script in scripts:
        print(f"== {script}", flush=True)
        command = [sys.executable, str(ROOT / f"benches/{script}.py")]
        subprocess.run(command, check=True, env=os.environ | ENVIRONMENT)
