"""Runs `distributed_test.py` of the installed PyTorch wheel on a given backend.

Most of its tests run only if BACKEND names a built-in backend. So BACKEND is "gloo", and each rank
substitutes the backend under test wherever a test creates a Gloo group.
"""

import functools
import importlib
import inspect
import multiprocessing
import os
import time
import unittest

import torch.distributed as dist
from torch.testing._internal import common_distributed

WORLD_SIZE = 4


def substitute_backend(create_group, backend):
    """Wraps `create_group` so that it creates a group of `backend` when called with "gloo"."""

    @functools.wraps(create_group)
    def wrapper(*arguments, **options):
        call = inspect.signature(create_group).bind(*arguments, **options)
        if call.arguments.get("backend") == "gloo":
            call.arguments["backend"] = backend
        return create_group(*call.args, **call.kwargs)

    return wrapper


@functools.cache
def create_test_class(backend):
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(WORLD_SIZE))
    # The tests of subgroups ask for 8 ranks, but use only the first 3.
    common_distributed.skip_if_small_worldsize = lambda test: test
    suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")

    class ForkedTests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

        @classmethod
        def _run(cls, *arguments, **options):
            dist.init_process_group = substitute_backend(dist.init_process_group, backend)
            dist.new_group = substitute_backend(dist.new_group, backend)
            super()._run(*arguments, **options)

    return ForkedTests


def list_tests():
    return unittest.defaultTestLoader.getTestCaseNames(create_test_class("gloo"))


def run_test(name, backend):
    """Returns the outcome ("passed", "failed" or "skipped") and the traceback of a failure."""
    result, start = unittest.TestResult(), time.monotonic()
    create_test_class(backend)(name).run(result)
    tracebacks = "".join(traceback for _, traceback in result.errors + result.failures)
    outcome = "failed" if tracebacks else "skipped" if result.skipped else "passed"
    print(f"{name} {outcome} on {backend} in {time.monotonic() - start:.1f} s")
    return outcome, tracebacks
