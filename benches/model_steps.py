"""Times training steps of Hetu's example models. A process can import only one Hetu."""

import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from common import ROOT
from markdown_table import print_header, print_row
from operator_timing import NOOP_FUNCTION, Function, create_random, measure_microseconds

BERT_OPTIONS = ["--batch-size", "32"]
WIDE_DEEP_ROW_COUNTS = [1 << 14, 1 << 18, 1 << 22]


def run_with_hetu(commit: str, benchmark: Callable[[Any], None]) -> None:
    """Calls `benchmark` with the module `hetu` of `commit`, set up as in the tests."""
    sys.path.insert(0, str(ROOT / "tests"))
    from support.hetu_checkout import SCRIPTS, SOURCE_VARIABLES, HetuCheckout, find_checkout

    if not find_checkout(commit):
        return print(f"\nSkipped: needs a Hetu checkout at {commit} as {SOURCE_VARIABLES[commit]}")
    with tempfile.TemporaryDirectory() as directory:
        HetuCheckout(commit, Path(directory))
        sys.path[:0] = [os.path.join(directory, "python"), str(SCRIPTS)]
        runpy.run_path(str(SCRIPTS / "site/sitecustomize.py"))
        benchmark(import_module("hetu"))


def benchmark_first_steps() -> None:
    sys.path.insert(0, str(ROOT / "tests"))
    from support.hetu_checkout import SCRIPTS, SOURCE_VARIABLES, HetuCheckout, find_checkout

    print_header("model", "kernel cache", "set-up, s", "first step, s")
    for title, commit, arguments in (
        ("ResNet-18", "149095d", ["resnet"]),
        ("BERT-base", "6a501c9", ["bert", *BERT_OPTIONS]),
    ):
        if not find_checkout(commit):
            print(f"Skipped {title}: needs a checkout at {commit} as {SOURCE_VARIABLES[commit]}")
            continue
        with tempfile.TemporaryDirectory() as directory:
            env = os.environ | HetuCheckout(commit, Path(directory)).env
            env["PYTHONPATH"] += os.pathsep + str(SCRIPTS)
            # NVRTC has a cache of its own, in the driver's directory.
            env |= {name: f"{directory}/{name}" for name in ("HETU_CACHE_DIR", "CUDA_CACHE_PATH")}
            command = [sys.executable, str(ROOT / "benches/first_step.py"), *arguments]
            for cache_state in "empty", "full":
                output = subprocess.check_output(command, env=env, text=True)
                print_row(title, cache_state, *map(float, output.split("seconds:")[1].split()))


def print_step_times(title: str, hetu: Any, hetu_step: Function, torch_step: Function) -> None:
    print_header(title, "ms per step")
    times = measure_microseconds(hetu_step, torch_step, batch_us=5e4)
    for name, duration in zip(("Hetu", "PyTorch"), times, strict=True):
        print_row(name, duration / 1e3)
    # With each operator replaced by a no-op, only the time of Hetu's Python remains.
    functions = vars(hetu._base._LIB)
    memory_prefixes = "_", "DLArray", "DLStream", "DLEvent"
    native = {
        name: value for name, value in functions.items() if not name.startswith(memory_prefixes)
    }
    functions.update(dict.fromkeys(native, NOOP_FUNCTION))
    print_row("Hetu without operators", measure_microseconds(hetu_step, batch_us=5e4)[0] / 1e3)
    functions.update(native)


def translate_to_torch(loss: Any, values: dict[Any, Tensor]) -> Callable[[], Tensor]:
    """Returns a function that evaluates Hetu's graph with PyTorch. `values` has its leaves."""

    def create_batch_norm(node: Any) -> Callable[..., Tensor]:
        running = [torch.ones(node.inputs[1].shape[1], device="cuda") for _ in range(2)]
        return lambda x, a, b: F.batch_norm(
            x, *running, a.view(-1), b.view(-1), True, 0.1, node.eps
        )

    translators: dict[str, Callable[[Any], Callable[..., Tensor]]] = {
        "Conv2dOp": lambda node: partial(F.conv2d, stride=node.stride, padding=node.padding),
        "Batch_NormalizationOp": create_batch_norm,
        "ReluOp": lambda _: torch.relu,
        "AddOp": lambda _: torch.add,
        "PadOp": lambda node: partial(F.pad, pad=[n for pair in node.paddings[::-1] for n in pair]),
        "Avg_Pool2dOp": lambda node: partial(F.avg_pool2d, kernel_size=node.kernel_H),
        "Array_ReshapeOp": lambda node: partial(torch.reshape, shape=node.output_shape),
        "MatMulOp": lambda _: torch.matmul,
        "BroadcastToOp": lambda _: Tensor.expand_as,
        "SoftmaxCrossEntropyOp": lambda _: partial(F.cross_entropy, reduction="none"),
        "ReduceMeanOp": lambda _: torch.mean,
    }
    order = sys.modules["hetu.gpu_ops.executor"].find_topo_sort([loss])
    steps = [(node, translators[type(node).__name__](node)) for node in order if node not in values]

    def run_forward() -> Tensor:
        for node, function in steps:
            values[node] = function(*[values[source] for source in node.inputs])
        return values[loss]

    return run_forward


def benchmark_resnet(hetu: Any) -> None:
    import_module("training").add_example_path("cnn")
    models = import_module("models")
    x, labels, gpu = hetu.Variable("x"), hetu.Variable("labels"), hetu.gpu(0)
    loss, _ = models.resnet18(x, labels)
    hetu_optimizer = hetu.optim.SGDOptimizer(0.01)
    executor = hetu.Executor([loss, hetu_optimizer.minimize(loss)], ctx=gpu, seed=1)
    values = {
        x: create_random(128, 3, 32, 32),
        labels: torch.softmax(9 * create_random(128, 10), 1),
    }
    feed = {node: hetu.array(value.cpu().numpy(), gpu) for node, value in values.items()}
    for node, array in zip(hetu_optimizer.params, hetu_optimizer.tensors, strict=True):
        values[node] = torch.tensor(array.asnumpy(), device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([values[node] for node in hetu_optimizer.params], 0.01)
    run_forward = translate_to_torch(loss, values)

    def run_torch_step() -> Tensor:
        optimizer.zero_grad()
        (value := run_forward()).backward()
        optimizer.step()
        return value.detach()

    run_hetu_step = partial(executor.run, feed_dict=feed)
    print_header("ResNet-18 loss at step", "Hetu", "PyTorch")
    for step in range(1, 4):
        print_row(step, f"{run_hetu_step()[0].asnumpy()[0]:.5f}", f"{run_torch_step():.5f}")
    print_step_times("ResNet-18, 128 x 3 x 32 x 32", hetu, run_hetu_step, run_torch_step)


def benchmark_bert(hetu: Any) -> None:
    script = import_module("train_bert")
    options = script.parse_options(BERT_OPTIONS)
    trainer = script.BertTrainer(options)
    title = f"BERT-base, {options.batch_size} x {options.sequence_length}, with dropout and Adam"
    run_hetu_step = partial(trainer.executor.run, feed_dict=trainer.feed)
    print_step_times(title, hetu, run_hetu_step, trainer.create_reference("cuda"))


def benchmark_wide_deep(hetu: Any) -> None:
    create_executor = import_module("train_wide_deep").create_executor
    executors = [create_executor(count, 128, batch_count=256) for count in WIDE_DEEP_ROW_COUNTS]
    times = measure_microseconds(*(executor.run for executor in executors), batch_us=5e4)
    print_header("Wide&Deep, table rows", "table, MiB", "ms per step")
    for row_count, duration in zip(WIDE_DEEP_ROW_COUNTS, times, strict=True):
        print_row(row_count, row_count * 128 * 4 >> 20, duration / 1e3)
