"""PyTorch's parts for the modules that the shared layer defines."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sparse3d_shared._layers.parts import Parts

from ._arrays.framework import TORCH
from ._autograd.row_reduce import reduce_rows
from ._backends import backend_for
from ._batch_norm import SparseBatchNorm
from ._convolution import (
    SparseConv1d,
    SparseConv2d,
    SparseConv3d,
    SparseConv4d,
    SparseInverseConv1d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SparseInverseConv4d,
)
from ._linear import plain_linear
from ._norms import SparseLayerNorm32
from ._pointwise import SparseGELU, SparseLinear, SparseReLU
from ._tensors import SparseTensor, VarLenTensor

PARTS = Parts(
    framework=TORCH,
    sparse=SparseTensor,
    var_len=VarLenTensor,
    backend_for=backend_for,
    reduce_rows=reduce_rows,
    parameter=lambda shape, mean, std: nn.Parameter(torch.randn(*shape) * std + mean),
    checkpoint=lambda _, function, *arrays: checkpoint(function, *arrays, use_reentrant=False),
    linear=plain_linear,
    silu=nn.SiLU,
    group=nn.Module,
    chain=nn.ModuleList,
    sequence=lambda layers: nn.Sequential(*layers),
    sparse_linear=SparseLinear,
    gelu=SparseGELU,
    relu=SparseReLU,
    layer_norm=SparseLayerNorm32,
    batch_norm=SparseBatchNorm,
    convs={1: SparseConv1d, 2: SparseConv2d, 3: SparseConv3d, 4: SparseConv4d},
    inverse_convs={
        1: SparseInverseConv1d,
        2: SparseInverseConv2d,
        3: SparseInverseConv3d,
        4: SparseInverseConv4d,
    },
)
