"""A non-blocking host all-reduce versus MPI_Iallreduce of each installed MPI, in the same run.

It times start plus wait, and how much of a 64 MiB all-reduce is hidden behind a computation of the
same length. The ranks are not bound to CPUs, and the overlap needs two CPUs for each rank.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from common import ROOT, find_free_port, find_mpiruns, get_output, is_open_mpi, report_speedup

CPU_COUNT = len(os.sched_getaffinity(0))


def build_program(mpicc: Path, output_directory: str) -> str:
    program, library_directory = f"{output_directory}/overlap", ROOT / "build/lib"
    link_options = [f"-L{library_directory}", f"-Wl,-rpath,{library_directory}", "-l_nccl_runtime"]
    command = [str(mpicc), "-O2", f"-I{ROOT / 'include'}", str(ROOT / "benches/overlap.c")]
    subprocess.run([*command, *link_options, "-o", program], check=True)
    return program


def run_benchmark(mpirun: str, program: str, rank_count: int, seconds: float) -> None:
    options = ["--use-hwthread-cpus"] if is_open_mpi(mpirun) else []
    command = [mpirun, *options, "--bind-to", "none", "-np", str(rank_count), program]
    rows = list(
        map(json.loads, get_output([*command, find_free_port(), str(seconds)]).splitlines())
    )
    print(f"{mpirun}, {rank_count} ranks on {CPU_COUNT} CPUs")
    latencies = [row for row in rows if "bytes" in row]
    for row in latencies:
        times = f"{row['hetu'] * 1e6:10.2f} us {row['MPI'] * 1e6:10.2f} us"
        print(f"{row['bytes']:12} B {times} {row['MPI'] / row['hetu']:6.2f}x")
    speedups = [row["MPI"] / row["hetu"] for row in latencies if row["bytes"] >= 16384]
    report_speedup("start plus wait, from 16 KiB", speedups, min_target=2)
    for row in rows[len(latencies) :]:
        hidden = 1 - (row["total"] - row["computation"]) / row["communication"]
        verdict = "meets" if hidden >= 0.9 else "MISSES"
        target = f"{verdict} 90%" if 2 * rank_count <= CPU_COUNT else "no spare CPUs"
        print(
            f"{row['library']:>4}: {hidden:4.0%} of {row['communication'] * 1e3:.1f} ms is hidden"
            + (f" ({target})" if row["library"] == "hetu" else "")
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_rank_counts = sorted({2, max(2, min(CPU_COUNT // 2, 8))})
    parser.add_argument("--ranks", type=int, nargs="+", default=default_rank_counts)
    parser.add_argument("--seconds", type=float, default=0.3, help="duration of each measurement")
    options = parser.parse_args()
    for mpirun in find_mpiruns():
        mpicc = Path(mpirun).with_name(Path(mpirun).name.replace("mpirun", "mpicc"))
        if not mpicc.exists():
            print(f"{mpirun} is skipped, as there is no {mpicc}")
            continue
        with tempfile.TemporaryDirectory() as output_directory:
            program = build_program(mpicc, output_directory)
            for rank_count in options.ranks:
                run_benchmark(mpirun, program, rank_count, options.seconds)


if __name__ == "__main__":
    main()
