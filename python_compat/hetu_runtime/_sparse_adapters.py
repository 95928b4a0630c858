"""Adapters that read and replace the arrays of sparse objects of each framework."""

from __future__ import annotations

import abc
import functools
import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._native import COO, CSC, CSR, ROWS
from ._operand import Operand
from ._operands import describe_array

_FORMATS = {"csr": CSR, "csc": CSC, "coo": COO}


@dataclass
class IndexedSlices:
    """A subset of the rows of a table of shape `dense_shape`: `values[i]` is row `indices[i]`.

    The arrays are numpy's, CuPy's or PyTorch's. Hetu's class of this name works as well.
    """

    indices: Any = None
    values: Any = None
    dense_shape: tuple[int, ...] | None = None


@dataclass
class SparseContents:
    """The shape and arrays of a matrix, as in `hetu_sparse`."""

    shape: tuple[int, int]
    major: Any
    minor: Any
    values: Any
    is_canonical: bool = False


class SparseAdapter(abc.ABC):
    """Reads and writes one family of sparse classes."""

    #: Whether `*`, and so the op "prod", is the matrix product.
    is_prod_matmul = False
    #: The index and value dtypes, if the class supports only one pair.
    required_dtypes: tuple[str, str] | None = None

    @abc.abstractmethod
    def get_format(self, matrix: Any) -> int: ...

    @abc.abstractmethod
    def get_contents(self, matrix: Any) -> SparseContents: ...

    @abc.abstractmethod
    def set_contents(self, matrix: Any, contents: SparseContents) -> None: ...

    def get_template_array(self, matrix: Any) -> Any:
        """Returns an array of the matrix's framework and device, or None if it has none."""
        return matrix.data

    def describe_indices(self, array: Any, stream: Any) -> Operand:
        return describe_array(array, stream, is_output=False)

    def create_empty(self, template: Any) -> Any:
        """Returns an object of the class of `template`, for `set_contents`."""
        matrix = object.__new__(type(template))
        vars(matrix).update(vars(template))
        return matrix


class _SciPyAdapter(SparseAdapter):
    """scipy.sparse and cupyx.scipy.sparse. Their constructors would scan and narrow the indices."""

    def __init__(self, is_prod_matmul: bool) -> None:
        self.is_prod_matmul = is_prod_matmul

    def get_format(self, matrix: Any) -> int:
        if matrix.format not in _FORMATS:
            raise TypeError(f"a sparse matrix must be CSR, CSC or COO, not {matrix.format}")
        return _FORMATS[matrix.format]

    def get_template_array(self, matrix: Any) -> Any:
        return np.empty(0) if matrix.format in ("lil", "dok") else matrix.data

    def get_contents(self, matrix: Any) -> SparseContents:
        if len(matrix.shape) != 2:
            raise ValueError(f"a sparse matrix must have two dimensions, not shape {matrix.shape}")
        is_coo = matrix.format == "coo"
        major, minor = (matrix.row, matrix.col) if is_coo else (matrix.indptr, matrix.indices)
        if major.dtype != minor.dtype and major.dtype.kind == minor.dtype.kind == "i":
            major, minor = major.astype("int64"), minor.astype("int64")
        return SparseContents(matrix.shape, major, minor, matrix.data)

    def set_contents(self, matrix: Any, contents: SparseContents) -> None:
        fields = vars(matrix)
        major, minor, fields["data"] = contents.major, contents.minor, contents.values
        fields["_shape"] = contents.shape
        if matrix.format == "coo":
            indices = (
                {"row": major, "col": minor} if "row" in fields else {"coords": (major, minor)}
            )
            fields.update(indices, has_canonical_format=contents.is_canonical)
            return
        fields.update(indptr=major, indices=minor, _has_canonical_format=contents.is_canonical)
        fields["_has_sorted_indices"] = True
        if not contents.is_canonical:
            del fields["_has_sorted_indices"]


class _HetuMatrixAdapter(SparseAdapter):
    """ND_Sparse_Array: CSR, whose int32 indices are stored in Hetu's float32 arrays."""

    is_prod_matmul = True
    required_dtypes = ("int32", "float32")

    def get_format(self, matrix: Any) -> int:
        return CSR

    def get_contents(self, matrix: Any) -> SparseContents:
        return SparseContents(matrix.shape, matrix.row, matrix.col, matrix.data)

    def set_contents(self, matrix: Any, contents: SparseContents) -> None:
        matrix.row, matrix.col, matrix.data = contents.major, contents.minor, contents.values
        matrix.nrow, matrix.ncol = contents.shape

    def describe_indices(self, array: Any, stream: Any) -> Operand:
        operand = describe_array(array, stream, is_output=False)
        operand.dtype = "int32"
        return operand

    def create_empty(self, template: Any) -> Any:
        return type(template)(None, None, None, 0, 0)


class _IndexedSlicesAdapter(SparseAdapter):
    """This package's IndexedSlices, and Hetu's, whose row indices are floats."""

    def __init__(self, is_hetu_class: bool) -> None:
        self.required_dtypes = ("float32", "float32") if is_hetu_class else None

    def get_format(self, matrix: Any) -> int:
        return ROWS

    def get_contents(self, matrix: Any) -> SparseContents:
        if len(matrix.dense_shape or ()) != 2:
            raise ValueError(f"dense_shape must have two dimensions, not {matrix.dense_shape}")
        return SparseContents(tuple(matrix.dense_shape), matrix.indices, None, matrix.values)

    def set_contents(self, matrix: Any, contents: SparseContents) -> None:
        # Hetu's `deduplicated` is unchanged: it says whether Hetu owns the arrays and frees them.
        matrix.indices, matrix.values = contents.major, contents.values
        matrix.dense_shape = contents.shape

    def get_template_array(self, matrix: Any) -> Any:
        return matrix.values

    def create_empty(self, template: Any) -> Any:
        return type(template)()


class _TorchAdapter(SparseAdapter):
    """A COO tensor that is not a matrix is a table, whose rows are its sparse axes."""

    def get_format(self, matrix: Any) -> int:
        name = str(matrix.layout).removeprefix("torch.sparse_")
        is_matrix = (matrix.dim(), matrix.sparse_dim()) == (2, 2)
        if name not in _FORMATS or not (is_matrix or name == "coo"):
            raise TypeError(
                "a sparse tensor must be COO, or a CSR or CSC matrix, not "
                f"{matrix.layout} of shape {tuple(matrix.shape)}"
            )
        return _FORMATS[name] if is_matrix else ROWS

    def get_template_array(self, matrix: Any) -> Any:
        return sys.modules["torch"].empty(0, device=matrix.device)

    def get_contents(self, matrix: Any) -> SparseContents:
        matrix, shape, layout = matrix.detach(), tuple(matrix.shape), self.get_format(matrix)
        if layout == CSR:
            arrays = matrix.crow_indices(), matrix.col_indices()
        elif layout == CSC:
            arrays = matrix.ccol_indices(), matrix.row_indices()
        if layout in (CSR, CSC):
            return SparseContents(shape, *arrays, matrix.values())
        indices, values = matrix._indices(), matrix._values()
        if layout == COO:
            return SparseContents(shape, indices[0], indices[1], values)
        ids = indices[0] if len(indices) else indices.new_zeros(len(values))
        for axis in range(1, len(indices)):
            ids = ids * shape[axis] + indices[axis]
        table_shape = self._get_table_shape(matrix)
        rows = values.reshape(len(values), table_shape[1])
        _synchronize_current_stream(rows)
        return SparseContents(table_shape, ids, None, rows)

    def set_contents(self, matrix: Any, contents: SparseContents) -> None:
        torch = sys.modules["torch"]
        with torch.no_grad(), torch.sparse.check_sparse_tensor_invariants(False):
            if matrix.is_sparse:
                matrix.data = self._create_coo_tensor(matrix, contents)
            else:
                self._set_compressed_contents(matrix, contents)
        _synchronize_current_stream(matrix)

    def _create_coo_tensor(self, template: Any, contents: SparseContents) -> Any:
        torch, values, sparse_dim = sys.modules["torch"], contents.values, template.sparse_dim()
        shape: tuple[int, ...] = contents.shape
        if contents.minor is not None:
            indices = torch.stack([contents.major, contents.minor])
        elif self._get_table_shape(template) == shape and sparse_dim:
            shape = tuple(template.shape)
            indices = torch.stack(torch.unravel_index(contents.major, shape[:sparse_dim]))
            values = values.reshape(len(values), *shape[sparse_dim:])
        else:
            indices = contents.major[None]
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=contents.is_canonical)

    def _set_compressed_contents(self, matrix: Any, contents: SparseContents) -> None:
        """Assigning to `data` would not replace the arrays of a CSR or CSC tensor."""
        dtype, index_dtype = contents.values.dtype, self.get_contents(matrix).major.dtype
        if dtype != matrix.dtype:
            raise TypeError(f"out_array has dtype {matrix.dtype}, but the result has {dtype}")
        torch = sys.modules["torch"]
        if max(*contents.shape, len(contents.values)) > torch.iinfo(index_dtype).max:
            raise TypeError(f"out_array has {index_dtype} indices, but the result needs int64")
        arrays = contents.major.to(index_dtype), contents.minor.to(index_dtype), contents.values
        result = torch.sparse_compressed_tensor(*arrays, contents.shape, layout=matrix.layout)
        matrix.resize_as_sparse_(result).copy_(result)

    def create_empty(self, template: Any) -> Any:
        return sys.modules["torch"].zeros_like(template)

    @staticmethod
    def _get_table_shape(matrix: Any) -> tuple[int, int]:
        shape, sparse_dim = matrix.shape, matrix.sparse_dim()
        return math.prod(shape[:sparse_dim]), math.prod(shape[sparse_dim:])


def _synchronize_current_stream(tensor: Any) -> None:
    """A sparse call blocks, and may run on another stream than PyTorch's current one."""
    if tensor.is_cuda:
        sys.modules["torch"].cuda.current_stream(tensor.device).synchronize()


_TORCH_ADAPTER = _TorchAdapter()


def find_adapter(matrix: Any) -> SparseAdapter | None:
    """Returns None for an object that is not sparse. No framework is imported here."""
    adapter = _find_class_adapter(matrix.__class__)
    if adapter is _TORCH_ADAPTER and not _is_sparse_layout(matrix.layout):
        return None
    return adapter


@functools.cache
def _is_sparse_layout(layout: Any) -> bool:
    return str(layout).startswith("torch.sparse_")


@functools.cache
def _find_class_adapter(cls: type) -> SparseAdapter | None:
    if (torch := sys.modules.get("torch")) and issubclass(cls, torch.Tensor):
        return _TORCH_ADAPTER
    base_names = {base.__name__ for base in cls.__mro__}
    for module in map(sys.modules.get, ("scipy.sparse", "cupyx.scipy.sparse")):
        if module and issubclass(cls, getattr(module, "sparray", ())):
            return _SciPyAdapter(is_prod_matmul=False)
        if module and issubclass(cls, module.spmatrix):
            return _SciPyAdapter(is_prod_matmul=True)
    if "ND_Sparse_Array" in base_names:
        return _HetuMatrixAdapter()
    return (
        _IndexedSlicesAdapter(not issubclass(cls, IndexedSlices))
        if "IndexedSlices" in base_names
        else None
    )


def is_sparse(argument: Any) -> bool:
    """Whether `argument` is a sparse object, or a list that starts with one."""
    first = argument[0] if isinstance(argument, (list, tuple)) and argument else argument
    return find_adapter(first) is not None
