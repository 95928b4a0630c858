"""PyTorch's sparse tensors, against the same calls on their dense forms."""

import pytest

from support import ranks
from support.job import run_job
from support.layouts import parametrize_layouts
from support.requirements import require_module


def check_sparse_tensors(rank, size):
    import torch

    comm, device = ranks.create_group(), "cuda" if ranks.uses_gpu() else "cpu"
    generator = torch.Generator().manual_seed(1)
    for shape, convert in [
        ((7, 5), torch.Tensor.to_sparse_coo),
        ((7, 5), torch.Tensor.to_sparse_csr),
        ((7, 5), torch.Tensor.to_sparse_csc),
        ((9,), torch.Tensor.to_sparse_coo),
        ((4, 3, 5), torch.Tensor.to_sparse_coo),
        ((4, 3, 5), lambda tensor: tensor.to_sparse(1)),
        ((4, 3, 5, 2), lambda tensor: tensor.to_sparse(2)),
    ]:
        dense = torch.randint(-9, 4, (size, *shape), generator=generator).relu().to(device).double()
        source, target = convert(dense[rank]), convert(dense[0] * 0)
        comm.all_reduce(source, target)
        assert target.layout == source.layout and target.sparse_dim() == source.sparse_dim()
        assert torch.equal(target.to_dense(), dense.sum(0)), shape
        assert torch.equal(source.to_dense(), dense[rank])
        comm.all_reduce(target, target, async_op=True).wait()
        assert torch.equal(target.to_dense(), size * dense.sum(0)), shape
        gathered = []
        comm.all_gather(source, gathered, 1)
        assert torch.equal(torch.stack([tensor.to_dense() for tensor in gathered]), dense)
        comm.broadcast(source, 1)
        assert torch.equal(source.to_dense(), dense[1])

    embedding = torch.nn.Embedding(4, 2, sparse=True, device=device)
    embedding(torch.tensor([rank, 3, rank], device=device)).sum().backward()
    comm.all_reduce(embedding.weight.grad, embedding.weight.grad)
    assert embedding.weight.grad.to_dense()[:, 0].tolist() == [2, 2, 0, 2]
    assert embedding.weight.grad.is_coalesced()

    blocked = torch.eye(4, device=device).to_sparse_bsr(2)
    with pytest.raises(TypeError, match="must be COO, or a CSR or CSC matrix"):
        comm.all_reduce(blocked, blocked)


@parametrize_layouts("host", "cuda_ipc")
def test_sparse_tensors_match_their_dense_forms(layout):
    require_module("torch")
    run_job(check_sparse_tensors, 2, layout=layout)
