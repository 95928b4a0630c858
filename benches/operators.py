"""Times the GPU operators versus PyTorch eager, in float32 without TF32, and prints Markdown.

Needs a GPU and PyTorch. The section `resnet` also needs a full Hetu checkout at 149095d as
HETU_SRC, `bert` and `wide_deep` need one at 6a501c9 as HETU_MOE_SRC, and `first_step` needs both.
"""

import argparse
import ctypes
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import torch

from basic_cases import get_image_cases, get_memory_bound_cases, get_product_cases
from markdown_table import print_header, print_row
from model_steps import (
    benchmark_bert,
    benchmark_first_steps,
    benchmark_resnet,
    benchmark_wide_deep,
    run_with_hetu,
)
from operator_timing import (
    STREAM,
    Case,
    Function,
    OperatorCall,
    create_random,
    load_library,
    measure_microseconds,
)

SMALL_SHAPE, LARGE_SHAPE = (64, 128), (65536, 1024)
IMAGE_SHAPES = (128, 128, 64, 64), (128, 16, 32, 32), (128, 128, 4, 4), (256, 2048, 7, 7)
FAMILIES = sorted(path.stem for path in Path(__file__).with_name("operator_cases").glob("*.py"))
#: A failing operator exits its process, so CUDA is used only in child processes.
PROCESSES = multiprocessing.get_context("fork")
TIME_TITLES = "ours, µs", "PyTorch, µs", "speedup"


@cache
def measure_copy_bandwidth() -> float:
    """Returns the bytes that a copy of 256 MiB reads and writes per microsecond."""
    source = create_random(1 << 26)
    return 2 * source.nbytes / measure_microseconds(partial(source.clone().copy_, source))[0]


def measure_times(call: OperatorCall, baseline: Function) -> list[float]:
    our_time, baseline_time = measure_microseconds(call.run, baseline)
    return [our_time, baseline_time, baseline_time / our_time]


def measure_with_ctypes_time(call: OperatorCall, baseline: Function) -> list[object]:
    return [*measure_times(call, baseline), *measure_microseconds(call.run_noop)]


def measure_with_bandwidth(call: OperatorCall, baseline: Function) -> list[object]:
    times = measure_times(call, baseline)
    copy_time = call.traffic_bytes / measure_copy_bandwidth()
    return [*times, *(f"{copy_time / duration:.0%}" for duration in times[:2])]


Measure = Callable[[OperatorCall, Function], Iterable[object]]
#: The column titles, the function that returns a case's cells, and the cases.
Table = tuple[tuple[str, ...], Measure, Iterable[Case]]


def create_small_table(title: str, cases: Iterable[Case]) -> Table:
    return (title, *TIME_TITLES, "ctypes alone, µs"), measure_with_ctypes_time, cases


def create_large_table(title: str, cases: Iterable[Case]) -> Table:
    titles = title, *TIME_TITLES, "ours, of copy bandwidth", "PyTorch, of copy bandwidth"
    return titles, measure_with_bandwidth, cases


def format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def get_small_tables() -> Iterator[Table]:
    yield create_small_table(format_shape(SMALL_SHAPE), get_memory_bound_cases(*SMALL_SHAPE))


def get_large_tables() -> Iterator[Table]:
    yield create_large_table(format_shape(LARGE_SHAPE), get_memory_bound_cases(*LARGE_SHAPE))


def get_image_tables() -> Iterator[Table]:
    for shape in IMAGE_SHAPES:
        yield create_large_table(format_shape(shape), get_image_cases(*shape))


def get_product_tables() -> Iterator[Table]:
    yield ("product", *TIME_TITLES), measure_times, get_product_cases()


def get_family_tables(family: str) -> Iterator[Table]:
    get_cases = import_module(f"operator_cases.{family}").get_cases
    yield create_small_table(f"{family}, {format_shape(SMALL_SHAPE)}", get_cases(*SMALL_SHAPE))
    yield create_large_table(f"{family}, {format_shape(LARGE_SHAPE)}", get_cases(*LARGE_SHAPE))


def run_in_process(function: Function) -> bool:
    """Returns whether `function` succeeded."""
    process = PROCESSES.Process(target=function)
    process.start()
    process.join()
    return process.exitcode == 0


def print_tables(get_tables: Callable[[], Iterator[Table]]) -> bool:
    """Returns whether every case ran. After a case fails, a new process runs the later ones."""
    started_count = PROCESSES.RawValue("i", 0)

    def print_remaining_rows() -> None:
        if load_library(1).DLStreamCreate(0, ctypes.byref(STREAM)) != 0:
            sys.exit(1)
        case_count = 0
        for titles, measure, cases in get_tables():
            if case_count >= started_count.value:
                print_header(*titles)
            for name, call, baseline in cases:
                case_count += 1
                if case_count > started_count.value:
                    started_count.value = case_count
                    print_row(name, *measure(call, baseline))

    previous_count = 0
    while not run_in_process(print_remaining_rows):
        print(f"FAILED at or after case {started_count.value}")
        if started_count.value == previous_count:
            return False
        previous_count = started_count.value
    return previous_count == 0


def print_families(families: list[str]) -> bool:
    results = [print_tables(partial(get_family_tables, family)) for family in families]
    return all(results)


def print_device() -> None:
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"A copy of 256 MiB reads and writes {measure_copy_bandwidth() / 1e3:.0f} GB/s")


def main() -> None:
    sections: dict[str, Callable[[], bool]] = {
        "small": partial(print_tables, get_small_tables),
        "large": partial(print_tables, get_large_tables),
        "images": partial(print_tables, get_image_tables),
        "products": partial(print_tables, get_product_tables),
        "families": lambda: print_families(options.families),
    }
    for name, commit, benchmark in (
        ("resnet", "149095d", benchmark_resnet),
        ("bert", "6a501c9", benchmark_bert),
        ("wide_deep", "6a501c9", benchmark_wide_deep),
    ):
        sections[name] = partial(run_in_process, partial(run_with_hetu, commit, benchmark))
    sections["first_step"] = partial(run_in_process, benchmark_first_steps)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    options = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    if not run_in_process(print_device):
        sys.exit(1)
    if failed := [name for name in options.only if not sections[name]()]:
        sys.exit(f"failed sections: {', '.join(failed)}")


if __name__ == "__main__":
    main()
