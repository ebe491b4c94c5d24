"""Sparse 3D tensors and convolutions for PyTorch."""

from sparse3d_shared import BackendWarning, __version__, use_backend

from ._batch_norm import SparseBatchNorm
from ._convolution import (
    SparseConv3d,
    SparseInverseConv3d,
    backend_name,
    sparse_conv3d,
    sparse_inverse_conv3d,
)
from ._points import merge_duplicates, voxelize
from ._pointwise import SparseActivation, SparseGELU, SparseLinear, SparseReLU, SparseSiLU
from ._tensors import (
    SparseTensor,
    VarLenTensor,
    sparse_cat,
    sparse_unbind,
    varlen_cat,
    varlen_unbind,
)

__all__ = [
    "BackendWarning",
    "SparseActivation",
    "SparseBatchNorm",
    "SparseConv3d",
    "SparseGELU",
    "SparseInverseConv3d",
    "SparseLinear",
    "SparseReLU",
    "SparseSiLU",
    "SparseTensor",
    "VarLenTensor",
    "__version__",
    "backend_name",
    "merge_duplicates",
    "sparse_cat",
    "sparse_conv3d",
    "sparse_inverse_conv3d",
    "sparse_unbind",
    "use_backend",
    "varlen_cat",
    "varlen_unbind",
    "voxelize",
]
