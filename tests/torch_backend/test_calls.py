"""The results of every torch.distributed call, on CPU and CUDA tensors."""

import itertools
import warnings

import pytest

from support.job import run_job
from support.layouts import parametrize_layouts
from support.pytorch import parametrize_torch_versions
from support.ranks import uses_gpu

pytestmark = parametrize_torch_versions
#: For CPU tensors, a single round and several slices.
ROW_COUNTS = [2, 12_000]


def init_backend():
    import torch
    import torch.distributed as dist

    warnings.simplefilter("ignore", FutureWarning)
    dist.init_process_group("hetu")
    if uses_gpu():
        torch.set_default_device("cuda")
    return torch, dist


def create_values(seed, row_count=2, is_strided=False):
    """Returns a matrix of small integers that depend on `seed`."""
    import torch

    values = (torch.arange(row_count * 3.0).reshape(row_count, 3) + 5 * seed) % 11
    return values.t().contiguous().t() if is_strided else values


def assert_equal(actual, expected):
    import torch

    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=False)


def call_blocking(function, *arguments, **options):
    assert function(*arguments, **options) is None


def call_and_wait(function, *arguments, **options):
    work = function(*arguments, async_op=True, **options)
    assert work.wait() is True


def call_and_poll(function, *arguments, **options):
    work = function(*arguments, async_op=True, **options)
    while not work.is_completed():
        pass


def call_with_future(function, *arguments, **options):
    function(*arguments, async_op=True, **options).get_future().wait()


CALLERS = [call_blocking, call_and_wait, call_and_poll, call_with_future]


def check_collectives(rank, size):
    torch, dist = init_backend()
    ranks, root = range(size), size - 1
    for index, row_count, is_strided in itertools.product(range(4), ROW_COUNTS, [False, True]):
        # The ranks need not agree on async_op.
        call = CALLERS[(index + rank) % len(CALLERS)]

        def create(seed, extra_rows=0, row_count=row_count, is_strided=is_strided):
            return create_values(seed, row_count + extra_rows, is_strided)

        total = sum(map(create, ranks))
        call(dist.all_reduce, tensor := create(rank))
        assert_equal(tensor, total)
        call(dist.reduce, tensor := create(rank), root)
        assert_equal(tensor, total if rank == root else create(rank))
        call(dist.broadcast, tensor := create(rank), root)
        assert_equal(tensor, create(root))

        outputs = [create(9) for _ in ranks]
        call(dist.gather, create(rank), outputs if rank == root else None, root)
        assert_equal(outputs, [create(peer if rank == root else 9) for peer in ranks])
        inputs = list(map(create, ranks)) if rank == root else None
        call(dist.scatter, tensor := create(9), inputs, root)
        assert_equal(tensor, create(rank))

        flat = create(9, row_count * (size - 1))
        call(dist.all_gather_into_tensor, flat, create(rank))
        assert_equal(flat, torch.cat(list(map(create, ranks))))
        inputs = torch.cat([create(rank * size + peer) for peer in ranks])
        expected = [create(peer * size + rank) for peer in ranks]
        call(dist.reduce_scatter_tensor, tensor := create(9), inputs)
        assert_equal(tensor, sum(expected))
        call(dist.all_to_all_single, flat, inputs)
        assert_equal(flat, torch.cat(expected))

        for step in (0, 1):  # even and uneven lists
            call(
                dist.all_gather,
                outputs := [create(9, step * peer) for peer in ranks],
                create(rank, step * rank),
            )
            assert_equal(outputs, [create(peer, step * peer) for peer in ranks])
            inputs = [create(rank * size + peer, step * peer) for peer in ranks]
            expected = [create(peer * size + rank, step * rank) for peer in ranks]
            call(dist.reduce_scatter, tensor := create(9, step * rank), inputs)
            assert_equal(tensor, sum(expected))
            call(dist.all_to_all, outputs := [create(9, step * rank) for _ in ranks], inputs)
            assert_equal(outputs, expected)
            flat, splits = torch.cat(outputs) * 0, [list(map(len, outputs)), list(map(len, inputs))]
            call(dist.all_to_all_single, flat, torch.cat(inputs), *splits)
            assert_equal(flat, torch.cat(expected))
    dist.destroy_process_group()


@parametrize_layouts("host", "cuda_ipc", "nccl")
def test_collectives_give_the_same_results_in_every_form(torch_version, layout):
    run_job(check_collectives, 3, torch_version=torch_version, layout=layout)


def check_ops_and_dtypes(torch, dist, rank, size):
    values = torch.tensor([[1, 6, 3], [2, 5, 7], [6, 4, 2]])
    op_type = dist.ReduceOp
    references = {
        op_type.SUM: values.sum(0),
        op_type.PRODUCT: values.prod(0),
        op_type.MIN: values.amin(0),
        op_type.MAX: values.amax(0),
        op_type.AVG: values.sum(0) // size,
        op_type.BAND: values[0] & values[1] & values[2],
        op_type.BOR: values[0] | values[1] | values[2],
        op_type.BXOR: values[0] ^ values[1] ^ values[2],
    }
    for op, expected in references.items():
        dist.all_reduce(tensor := values[rank].clone(), op)
        assert_equal(tensor, expected)
    for factor, call in itertools.product([0.5, torch.tensor([0.5])], CALLERS):
        op = dist._make_nccl_premul_sum(factor)
        call(dist.all_reduce, tensor := values[rank].float(), op)
        assert_equal(tensor, values.sum(0) / 2)
        call(dist.reduce_scatter_tensor, output := torch.empty(1), values[rank].float(), op)
        assert output.item() == values.sum(0)[rank] / 2
    for dtype in [torch.int8, torch.float16, torch.bfloat16, torch.complex64, torch.bool]:
        dist.all_reduce(tensor := values[rank].to(dtype, copy=True))
        assert_equal(tensor, values.sum(0).to(dtype))
    for dtype in [torch.float8_e4m3fn, torch.float8_e8m0fnu]:
        outputs = [torch.ones(2).to(dtype) for _ in range(size)]
        dist.all_gather(outputs, torch.full([2], 2.0**rank).to(dtype))
        assert [output.float().tolist() for output in outputs] == [[1, 1], [2, 2], [4, 4]]
    dist.all_reduce(scalar := torch.tensor(2.0))
    assert scalar.item() == 2 * size
    dist.all_gather([torch.empty(0) for _ in range(size)], torch.empty(0))


def check_block_lists(torch, dist, rank, size):
    import hetu_runtime

    ranks = range(size)
    for call, row_count in itertools.product([call_blocking, call_and_wait], [2, 50_000]):

        def create(seed, row_count=row_count):
            """Rank 0 packs its lists, and rank 1 has its CPU tensors in shared memory."""
            values = create_values(seed, row_count, is_strided=rank == 0)
            if rank == 1 and not uses_gpu():
                return hetu_runtime.empty(values.shape, values.dtype).copy_(values)
            return values

        expected = list(map(create, ranks))
        # The single tensor is a block of its list: its own, or that of another rank.
        for index, root in itertools.product([rank, (rank + 1) % size], ranks):
            blocks = [create(rank) for _ in ranks]
            call(dist.all_gather, blocks, blocks[index])
            assert_equal(blocks, expected)
            blocks = [create(rank) for _ in ranks]
            call(dist.gather, blocks[index], blocks if rank == root else None, root)
            assert_equal(blocks, expected if rank == root else [expected[rank]] * size)
            blocks = list(map(create, ranks))
            call(dist.scatter, blocks[index], blocks if rank == root else None, root)
            assert_equal(blocks[index], expected[rank])
            blocks = list(map(create, ranks))
            call(dist.reduce_scatter, blocks[index], blocks)
            assert_equal(blocks[index], expected[rank] * size)
        # As on Gloo, a repeated output gets the block of the last rank.
        call(dist.all_gather, [output := create(9)] * size, create(rank))
        assert_equal(output, expected[-1])
        call(dist.reduce_scatter, output, [create(rank)] * size, dist.ReduceOp.MAX)
        assert_equal(output, torch.stack(expected).amax(0))
    if not uses_gpu():
        # A call follows the pending ones that write to its blocks.
        blocks, group = [torch.zeros(50_000) for _ in ranks], dist.new_group()
        work = dist.all_gather(blocks, torch.full([50_000], rank + 1.0), async_op=True)
        dist.reduce_scatter(output := torch.zeros(50_000), blocks, group=group)
        assert work.wait() and output.unique().tolist() == [(rank + 1) * size]


def check_autograd(torch, dist, rank, size):
    for call, is_strided in itertools.product(CALLERS, [False, True]):
        weight = torch.nn.Parameter(create_values(rank, is_strided=is_strided))
        loss = (weight * weight).sum()
        with torch.no_grad():
            call(dist.broadcast, weight, 0)
        outputs = [torch.nn.Parameter(create_values(9, is_strided=is_strided)) for _ in range(size)]
        call(dist.all_gather, outputs, weight)
        assert [tensor._version for tensor in (weight, *outputs)] == [0] * (size + 1)
        loss.backward()
        assert_equal(weight.grad, 2 * outputs[-1].detach())
        with torch.inference_mode():
            outputs = [create_values(rank, is_strided=is_strided) for _ in range(size)]
            call(dist.all_reduce, outputs[0])
            assert_equal(outputs[0], sum(map(create_values, range(size))))
            call(dist.all_gather, outputs, create_values(rank))
            assert_equal(outputs, list(map(create_values, range(size))))


def check_coalescing(torch, dist, rank, size):
    from torch.distributed.distributed_c10d import _coalescing_manager

    ranks, total = range(size), sum(map(create_values, range(size)))
    for device, is_async in itertools.product([None, total.device], [False, True]):
        tensors = [create_values(rank), create_values(rank, is_strided=True).double()]
        with _coalescing_manager(device=device, async_ops=is_async) as manager:
            for tensor in tensors:
                dist.all_reduce(tensor)
        manager.wait()
        assert_equal(tensors, [total, total.double()])
        outputs = [torch.zeros(size), torch.zeros(size, dtype=torch.int64)]
        with _coalescing_manager(device=device, async_ops=is_async) as manager:
            for output in outputs:
                dist.all_gather_into_tensor(output, output.new_full([1], rank))
        manager.wait()
        assert [output.tolist() for output in outputs] == [list(ranks)] * 2
        sums = [output.new_zeros(1) for output in outputs]
        with _coalescing_manager(device=device, async_ops=is_async) as manager:
            for output, input in zip(sums, outputs, strict=True):
                dist.reduce_scatter_tensor(output, input)
        manager.wait()
        assert [output.item() for output in sums] == [rank * size] * 2
    tensor, outputs = create_values(rank), [create_values(9) for _ in ranks]
    with _coalescing_manager(device=total.device):
        dist.broadcast(tensor, 1)
        dist.all_gather(outputs, create_values(rank))
    assert_equal([tensor, *outputs], list(map(create_values, [1, *ranks])))
    output_lists = [[torch.zeros(1), torch.zeros(2)] for _ in ranks]
    dist.all_gather_coalesced(output_lists, [torch.ones(1) * rank, torch.ones(2) * -rank])
    assert [torch.cat(pair).tolist() for pair in output_lists] == [[r, -r, -r] for r in ranks]


def check_messages(torch, dist, rank, size):
    previous_rank, next_rank = (rank - 1) % size, (rank + 1) % size
    for row_count, is_strided in itertools.product([2, 500_000], [False, True]):
        sent, received = (create_values(seed, row_count, is_strided) for seed in (rank, 9))
        calls = [
            dist.P2POp(dist.isend, sent, next_rank),
            dist.P2POp(dist.irecv, received, previous_rank),
        ]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        assert_equal(received, create_values(previous_rank, row_count))
    # The first call of a group need not involve all its ranks.
    group = dist.new_group()
    received = create_values(9)
    if rank == 0:
        dist.send(create_values(4), 2, group)
    elif rank == 2:
        assert dist.recv(received, 0, group) == 0
        assert_equal(received, create_values(4))
    if uses_gpu():
        return
    works = [dist.isend(torch.tensor(tag + rank), next_rank, tag=tag) for tag in (10, 20)]
    for tag in (20, 10):
        received = torch.tensor(0)
        assert dist.recv(received, tag=tag) == previous_rank
        assert received == tag + previous_rank
    assert all(work.wait() for work in works)


def check_objects_and_groups(torch, dist, rank, size):
    dist.all_gather_object(values := [None] * size, "x" * rank)
    assert values == ["", "x", "xx"]
    assert dist.get_backend() == "hetu"
    group = dist.new_group([0, 2], group_desc="even")
    if rank != 1:
        assert group.group_desc == "even"
        dist.broadcast_object_list(values := [{"rank": rank}], 2, group)
        assert values == [{"rank": 2}]
        dist.destroy_process_group(group)
    dist.monitored_barrier()
    dist.group.WORLD.monitored_barrier()
    if torch.__version__ >= "2.16":
        group = dist.split_group(split_ranks=[[1, 2]])
        if rank != 0:
            dist.all_reduce(tensor := torch.tensor(rank), group=group)
            assert tensor == 3
    if uses_gpu():
        # With device_id, the first batch need not involve all ranks.
        group, tensor = dist.new_group(device_id=torch.device("cuda", 0)), torch.tensor(rank)
        if rank != 2:
            call = dist.P2POp([dist.isend, dist.irecv][rank], tensor, 1 - rank, group)
            assert dist.batch_isend_irecv([call])[0].wait() and tensor == 0


def check_sparse(torch, dist, rank, size):
    dense = [torch.eye(4)[peer : peer + 2].t().contiguous() for peer in range(size)]
    for call, sparse_dim in itertools.product(CALLERS, [1, 2]):
        call(dist.all_reduce, tensor := dense[rank].to_sparse(sparse_dim))
        assert_equal(tensor.to_dense(), sum(dense))
    embedding = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(4, 1, sparse=True))
    embedding(torch.tensor([rank, 3])).sum().mul(size).backward()
    assert embedding.module.weight.grad.to_dense().flatten().tolist() == [1, 1, 1, size]


def check_works(torch, dist, rank, size):
    from torch.distributed import _functional_collectives as functional

    def reduce_again(future):
        [tensor] = future.value()
        return dist.all_reduce(tensor, async_op=True).get_future().wait()[0]

    future = dist.all_reduce(torch.ones(2), async_op=True).get_future()
    assert future.then(reduce_again).wait().tolist() == [size**2] * 2
    pending = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    dist.all_reduce(pending)
    assert pending.tolist() == [size**2] * 2

    group = dist.group.WORLD
    group.allreduce(tensor := torch.tensor([rank]), op=dist.ReduceOp.MAX).wait()
    group.allreduce([tensor]).wait()
    assert tensor.item() == (size - 1) * size
    group.broadcast(tensor := torch.tensor([rank]), 1).wait()
    work = group.allgather(outputs := [torch.tensor([0]) for _ in range(size)], tensor)
    work.wait()
    assert_equal(work.result(), [torch.tensor([1])] * size)
    group.barrier().wait()
    if not uses_gpu():
        # As on Gloo, a barrier follows the calls that nobody has waited for.
        work = dist.all_gather(outputs, torch.tensor([rank]), async_op=True)
        dist.barrier()
        assert torch.cat(outputs).tolist() == list(range(size))


def check_invalid_arguments(torch, dist, rank, size):
    one, two, freed = torch.ones(1), torch.ones(2), torch.ones(8)[4:]
    freed.untyped_storage().resize_(16)
    for message, function, *arguments in [
        ("output has 2 elements, but must have 3", dist.all_gather_into_tensor, two, one),
        ("input has 2 elements, but must have 3", dist.reduce_scatter_tensor, one, two),
        ("tensor_list has 1 tensors, but must have 3", dist.all_gather, [one], one),
        ("tensor has 1 elements, but must have 2", dist.all_gather, [two] * size, one),
        (r"input_list\[2\] has the dtype", dist.reduce_scatter, one, [one, one, one.to("meta")]),
        ("does not divide the 2 rows of input", dist.all_to_all_single, two, two),
        ("storage was freed or resized", dist.all_reduce, freed),
        ("broadcast view", dist.all_reduce, one.expand(2)),
        ("bitand is not defined", dist.all_reduce, one, dist.ReduceOp.BAND),
    ]:
        for call in (call_blocking, call_and_wait):
            with pytest.raises(ValueError, match=message):
                call(function, *arguments)
    dist.all_reduce(one)
    assert one.item() == size


FEATURE_CHECKS = [
    check_ops_and_dtypes,
    check_block_lists,
    check_autograd,
    check_coalescing,
    check_messages,
    check_objects_and_groups,
    check_works,
    check_invalid_arguments,
    check_sparse,
]


def check_features(rank, size):
    torch, dist = init_backend()
    for check in FEATURE_CHECKS:
        check(torch, dist, rank, size)
    dist.destroy_process_group()


@parametrize_layouts("host", "cuda_ipc", "nccl")
def test_ops_coalescing_messages_objects_and_futures(torch_version, layout):
    run_job(check_features, 3, torch_version=torch_version, layout=layout)


def check_streams_and_graphs(rank, size):
    torch, dist = init_backend()
    tensor, outputs = torch.zeros(1 << 16), [torch.zeros(1 << 16) for _ in range(size)]

    def run_step():
        tensor.add_(rank)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        dist.all_reduce(tensor, dist.ReduceOp.AVG, async_op=True).get_future().wait()
        dist.all_gather(outputs, tensor + rank, async_op=True).wait()
        return torch.stack(outputs).mean(1)

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.cuda._sleep(50_000_000 * rank)
        assert run_step().tolist() == [1, 2]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        means = run_step()
    for step in range(2, 10):
        graph.replay()
        assert means.tolist() == [step, step + 1]
    del graph
    dist.destroy_process_group()


@parametrize_layouts("cuda_ipc", "nccl")
def test_cuda_calls_follow_the_current_stream_and_can_be_captured(torch_version, layout):
    run_job(check_streams_and_graphs, 2, torch_version=torch_version, layout=layout)
