"""Graph capture through the C API, which serves emulated GPUs too."""

import contextlib
import ctypes
import time

import numpy as np

from hetu_runtime._operand import get_stream_address
from support import c_api, ranks
from support.abi import NDArray, Stream
from support.layouts import parametrize_layouts

GPU_LAYOUTS = ("emulated", "emulated_multi_host", "cuda_ipc", "nccl", "mixed")
parametrize_gpu_layouts = parametrize_layouts(*GPU_LAYOUTS)
parametrize_shared_gpu_layouts = parametrize_layouts("emulated", "cuda_ipc")


class Graph:
    """A graph with its own stream, on which it is captured and replayed."""

    def __init__(self, device=None):
        device = ranks.get_device() if device is None else device
        self.stream, self.handle = Stream(device), ctypes.c_void_p()
        self.place = c_api.Place(device, get_stream_address(self.stream))

    @contextlib.contextmanager
    def capture(self):
        c_api.check_status(c_api.lib.hetu_graph_begin_capture(self.place))
        try:
            yield self.stream
        finally:
            status = c_api.lib.hetu_graph_end_capture(self.place, ctypes.byref(self.handle))
        c_api.check_status(status)

    def launch(self):
        c_api.check_status(c_api.lib.hetu_graph_launch(self.handle, self.place))

    def run(self):
        self.launch()
        self.stream.sync()

    def destroy(self):
        c_api.check_status(c_api.lib.hetu_graph_destroy(self.handle))


def create_array(value=0, shape=100, dtype=np.float32):
    return NDArray(np.full(shape, value, dtype), ranks.get_device())


def fill_array(array, value):
    array.set(np.full(array.shape, value, array.dtype))


def assert_array_equals(array, expected):
    np.testing.assert_array_equal(array.get(), expected)


def capture_all_reduce(comm, array):
    graph = Graph()
    with graph.capture() as stream:
        comm.all_reduce(array, array, stream=stream)
    return graph


def wait_until(predicate, timeout=30):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)
