"""Calls that are captured in a graph and replayed."""

import concurrent.futures
import ctypes
import time
import weakref

import numpy as np
import pytest
from graph_helpers import (
    Graph,
    assert_array_equals,
    capture_all_reduce,
    create_array,
    fill_array,
    parametrize_gpu_layouts,
    parametrize_shared_gpu_layouts,
    wait_until,
)

import hetu_runtime
from hetu_runtime.distributed import init_process_group
from support import c_api, ranks
from support.abi import NDArray, Stream
from support.job import run_job
from support.layouts import parametrize_layouts
from support.process import find_free_port


def replay_every_collective(rank, size):
    comm, graph, root = ranks.create_group(), Graph(), size - 1
    block, blocks = create_array(shape=5), create_array(shape=(size, 5))
    shorts = create_array(dtype=np.int16)
    names = ["sum", "avg", "scaled", "reduce", "broadcast", "reduce_scatter", "scatter", "list"]
    outputs = {name: create_array(shape=5) for name in names}
    for name in ["all_gather", "gather", "all_to_all", "uneven", "long_list"]:
        outputs[name] = create_array(shape=(size, 5))
    empty = create_array(shape=0)
    with graph.capture() as stream:
        comm.all_reduce(block, outputs["sum"], stream=stream)
        comm.all_reduce(block, outputs["avg"], "avg", stream)
        comm.all_reduce(block, outputs["scaled"], hetu_runtime.ScaledSum(0.5), stream)
        comm.all_reduce(shorts, shorts, "max", stream)
        comm.all_reduce(empty, empty, stream=stream)
        comm.all_reduce([block, blocks], [outputs["list"], outputs["long_list"]], stream=stream)
        comm.reduce(block, outputs["reduce"], root, stream=stream)
        comm.broadcast(outputs["broadcast"], root, stream)
        comm.reduce_scatter(blocks, outputs["reduce_scatter"], 5, stream=stream)
        comm.all_gather(block, outputs["all_gather"], 5, stream)
        comm.scatter(blocks, outputs["scatter"], root, stream)
        comm.gather(block, outputs["gather"], root, stream)
        comm.all_to_all(blocks, outputs["all_to_all"], stream)
        comm.all_to_all_uneven(blocks, outputs["uneven"], [5] * size, [5] * size, stream)
        time.sleep(0.1)  # the library's threads poll during the capture
    assert_array_equals(outputs["sum"], 0)
    for step in range(1, 6):
        values = step * np.arange(1, size + 1, dtype=np.float32)
        for array in (block, shorts, outputs["broadcast"]):
            fill_array(array, values[rank])
        blocks.set(np.outer(values[rank] * np.arange(size), [1] * 5).astype(np.float32))
        graph.launch()
        total, per_rank = values.sum(), np.outer(values, [1] * 5)
        expected = {
            "sum": total,
            "avg": total / size,
            "scaled": total / 2,
            "list": total,
            "long_list": np.outer(total * np.arange(size), [1] * 5),
            "reduce": total * (rank == root),
            "broadcast": values[root],
            "reduce_scatter": total * rank,
            "all_gather": per_rank,
            "scatter": values[root] * rank,
            "gather": per_rank * (rank == root),
            "all_to_all": per_rank * rank,
            "uneven": per_rank * rank,
        }
        for name, value in expected.items():
            np.testing.assert_array_equal(outputs[name].get(), value, name)
        assert_array_equals(shorts, values.max())


@pytest.mark.parametrize("size", [1, 3])
@parametrize_gpu_layouts
def test_every_collective_is_replayed_with_new_data(layout, size):
    run_job(replay_every_collective, size, layout=layout)


def mix_replays_and_calls(rank, size):
    comm = ranks.create_group()
    arrays = [create_array(rank + index, dtype=np.uint32) for index in range(3)]
    graphs = [capture_all_reduce(comm, array) for array in arrays[:2]]
    expected = [np.arange(size, dtype=np.uint32) + index for index in range(3)]
    # More steps than the command ring has slots, with no host wait between them.
    for index in np.random.default_rng(1).integers(3, size=900):
        if index < 2:
            graphs[index].launch()
        else:
            comm.all_reduce(arrays[2], arrays[2], stream=graphs[0].stream)
        expected[index][:] = expected[index].sum(dtype=np.uint32)
    comm.synchronize()
    for array, values in zip(arrays, expected, strict=True):
        assert_array_equals(array, values[rank])


@parametrize_gpu_layouts
def test_replays_on_two_streams_mix_with_ordinary_calls(layout):
    run_job(mix_replays_and_calls, 3, layout=layout)


def replay_messages(rank, size):
    comm, graph = ranks.create_group(), Graph()
    previous_rank, next_rank = (rank - 1) % size, (rank + 1) % size
    sent, large = create_array(), create_array(shape=(1 << 20) + 1)
    outputs = [create_array() for _ in range(4)]
    large_output, total = create_array(shape=large.shape[0]), create_array()
    with graph.capture() as stream:
        with comm.group():
            comm.recv(outputs[0], previous_rank, stream, tag=7)
            comm.recv(large_output, next_rank, stream)
            comm.all_reduce(sent, total, stream=stream)
            comm.send(sent, next_rank, stream, tag=7)
            comm.send(large, previous_rank, stream)
        with comm.group():
            comm.send(sent, rank, stream)
            comm.recv(outputs[1], rank, stream)
        if rank > 0:
            comm.recv(outputs[2], previous_rank, stream)
        if rank < size - 1:
            comm.send(outputs[2] if rank else sent, next_rank, stream)
    for step in range(1, 6):
        fill_array(sent, 10 * step + rank)
        fill_array(large, -10 * step - rank)
        graph.launch()
        with comm.group():
            comm.send(total, next_rank, graph.stream)
            comm.recv(outputs[3], previous_rank, graph.stream)
        expected_total = sum(10 * step + peer for peer in range(size))
        expected = 10 * step + previous_rank, 10 * step + rank, 10 * step * (rank > 0)
        for output, value in zip(outputs, [*expected, expected_total], strict=True):
            assert_array_equals(output, value)
        assert_array_equals(large_output, -10 * step - next_rank)


@parametrize_gpu_layouts
def test_messages_and_call_groups_are_replayed(layout):
    run_job(replay_messages, 3, layout=layout)


def replay_requests(rank, size):
    comm, other_comm, graph = ranks.create_group(), ranks.create_group(), Graph()
    side_stream = Stream(rank)
    first, second, third, received = (create_array(rank + 1) for _ in range(4))
    other_comm.all_reduce(third, third, stream=side_stream, async_op=True)
    with graph.capture() as stream:
        requests = [comm.all_reduce(first, first, stream=stream, async_op=True)]
        # Each of these depends on the one before, with no explicit wait.
        requests.append(other_comm.all_reduce(first, second, stream=stream, async_op=True))
        other_comm.all_reduce(second, third, stream=stream)
        with comm.group(async_op=True) as request:
            comm.recv(received, (rank - 1) % size, stream)
            comm.send(third, (rank + 1) % size, stream)
        assert not request.is_completed()
        for wait in (request.wait, comm.synchronize):
            with pytest.raises(ValueError, match="under CUDA graph capture"):
                wait()
        request.wait_stream(side_stream)
        comm.all_reduce(received, received, stream=side_stream)
        for request in [*requests, comm.broadcast(second, 0, side_stream, async_op=True)]:
            request.wait_stream(stream)
    request.wait()
    comm.synchronize()
    assert_array_equals(first, rank + 1)
    for step in range(1, 4):
        fill_array(first, step)
        graph.run()
        assert_array_equals(second, step * size**2)
        assert_array_equals(received, step * size**4)


@parametrize_gpu_layouts
def test_requests_become_branches_of_the_graph(layout):
    run_job(replay_requests, 2, layout=layout)


def close_after_launch(rank, size):
    comm, control = ranks.create_group(), ranks.create_group()
    array, token = create_array(rank + 1), create_array()
    graph = capture_all_reduce(comm, array)
    # The stream of rank 0 reaches its replay long after the rank has begun to close.
    if rank == 0:
        control.recv(token, 1, graph.stream)
    else:
        time.sleep(1)
        control.send(token, 0, graph.stream)
    graph.launch()
    comm.stop()
    assert_array_equals(array, 3)


@parametrize_gpu_layouts
def test_close_waits_for_launched_replays(layout):
    run_job(close_after_launch, 2, layout=layout)


def receive_after_the_sender_is_done(rank, size, first_rank):
    comm, graph, array = ranks.create_group(), Graph(), create_array(5 * (rank == 0))
    for capturing_rank in (first_rank, 1 - first_rank):
        if rank == capturing_rank:
            with graph.capture() as stream:
                (comm.recv if rank else comm.send)(array, 1 - rank, stream)
        comm.barrier()
    if rank == 0:
        graph.run()
        graph.destroy()
        time.sleep(0.2)
        # These would take the memory of a staging buffer that was freed too early.
        assert len([create_array(9) for _ in range(10)]) == 10
        comm.barrier()
    else:
        comm.barrier()
        time.sleep(0.5)
        graph.run()
        assert_array_equals(array, 5)


@pytest.mark.parametrize("first_rank", [0, 1])
@parametrize_shared_gpu_layouts
def test_replayed_send_outlives_its_graph_and_its_process(layout, first_rank):
    run_job(receive_after_the_sender_is_done, 2, first_rank, layout=layout)


def destroy_graphs(rank, size):
    comm, output = ranks.create_group(), create_array(shape=1 << 18)
    for step in range(1, 4):
        graph, array = Graph(), create_array(step, shape=1 << 18)
        with graph.capture() as stream:
            comm.all_reduce([array], [output], stream=stream)
        array_reference = weakref.ref(array)
        del array
        graph.launch()
        assert array_reference()
        graph.destroy()
        assert_array_equals(output, step * size)
        # The package releases the array in its next native call.
        wait_until(
            lambda reference=array_reference: not (hetu_runtime.empty(1).size and reference())
        )


@parametrize_gpu_layouts
def test_graph_keeps_its_arrays_until_it_is_destroyed(layout):
    run_job(destroy_graphs, 2, layout=layout)


def make_rejected_calls(rank, size):
    comm, lazy_comm = ranks.create_group(), ranks.create_group(device=None)
    graph, array = Graph(), create_array(1)
    slices = hetu_runtime.IndexedSlices(create_array(0, 2), create_array(1, (2, 3)), (4, 3))
    with graph.capture() as stream:
        for async_op in (False, True):
            with pytest.raises(ValueError, match="first call on GPU arrays cannot be captured"):
                lazy_comm.all_reduce(array, array, stream=stream, async_op=async_op)
        with pytest.raises(ValueError, match="a sparse call cannot be captured"):
            comm.all_reduce(slices, hetu_runtime.IndexedSlices(), stream=stream)
        with pytest.raises(ValueError, match="already in a capture"):
            c_api.check_status(c_api.lib.hetu_graph_begin_capture(graph.place))
        comm.all_reduce(array, array, stream=stream)
    graph.run()
    lazy_comm.all_reduce(array, array)
    assert_array_equals(array, size**2)
    with pytest.raises(ValueError, match="no capture began"):
        c_api.check_status(
            c_api.lib.hetu_graph_end_capture(graph.place, ctypes.byref(graph.handle))
        )


@parametrize_shared_gpu_layouts
def test_rejected_calls_leave_the_capture_valid(layout):
    run_job(make_rejected_calls, 2, layout=layout)


def replay_ranks_on_threads(_rank, _size, port):
    def run_rank(rank):
        comm = init_process_group(2, rank, port=port, device=0)
        graph, array = Graph(0), NDArray(np.full(100, rank + 1, np.float32), 0)
        comm.barrier()
        with graph.capture() as stream:
            comm.all_reduce(array, array, stream=stream)
        comm.barrier()
        for _ in range(3):
            graph.launch()
        comm.stop()
        return array.get()

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(list(pool.map(run_rank, range(2))), 12)


@parametrize_shared_gpu_layouts
def test_ranks_of_one_process_capture_concurrently(layout):
    run_job(replay_ranks_on_threads, 1, find_free_port(), layout=layout, launcher="manual")


class Element(ctypes.Structure):
    """`hetu_element`."""

    _fields_ = (
        ("device", ctypes.c_int32),
        ("source", ctypes.c_void_p),
        ("destination", ctypes.c_void_p),
    )


def replay_multi_gpu_call(_rank, _size):
    graph, arrays = Graph(), [create_array(index + 1) for index in range(3)]
    elements = (Element * 3)(*(Element(0, array.address, array.address) for array in arrays))
    counts = ctypes.c_size_t(3), ctypes.c_size_t(100)

    def queue_all_reduce():
        arguments = elements, *counts, c_api.DTYPES["float32"], c_api.OPS["sum"], graph.place
        c_api.check_status(c_api.lib.hetu_multi_all_reduce(*arguments))

    with graph.capture():
        queue_all_reduce()
    graph.launch()
    queue_all_reduce()
    graph.launch()
    assert_array_equals(arrays[1], 6 * 3 * 3)


@parametrize_shared_gpu_layouts
def test_single_process_collective_is_replayed(layout):
    run_job(replay_multi_gpu_call, 1, layout=layout)


class EvenElements:
    """A strided view of a float32 array, whose producer uses the default stream."""

    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (array.address, False),
            "typestr": "<f4",
            "shape": (array.shape[0] // 2,),
            "strides": (8,),
        }


def replay_strided_views(rank, size):
    comm, graph, array = ranks.create_group(), Graph(), create_array()
    with graph.capture() as stream:
        comm.all_reduce(EvenElements(array), EvenElements(array), stream=stream)
        view = EvenElements(array)
        comm.all_reduce(view, view, stream=stream, async_op=True).wait_stream(stream)
    others = [create_array(9, shape=50) for _ in range(10)]
    for step in range(1, 4):
        fill_array(array, step)
        graph.run()
        assert_array_equals(array, [step * size**2, step] * 50)
    for other in others:
        assert_array_equals(other, 9)


@parametrize_layouts("cuda_ipc", "nccl")
def test_strided_views_keep_their_staging_buffers(layout):
    run_job(replay_strided_views, 2, layout=layout)
