"""MLX's parts for the modules that the shared layer defines."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx import nn

from sparse3d_shared._core.naming import publish
from sparse3d_shared._layers.parts import Parts

from ._arrays.framework import MLX
from ._autograd.row_reduce import reduce_rows
from ._backends import backend_for
from ._batch_norm import MlxSparseBatchNorm
from ._convolution import (
    MlxSparseConv1d,
    MlxSparseConv2d,
    MlxSparseConv3d,
    MlxSparseConv4d,
    MlxSparseInverseConv1d,
    MlxSparseInverseConv2d,
    MlxSparseInverseConv3d,
    MlxSparseInverseConv4d,
)
from ._norms import MlxSparseLayerNorm32
from ._pointwise import Linear, MlxSparseGELU, MlxSparseLinear, MlxSparseReLU
from ._tensors import MlxSparseTensor, MlxVarLenTensor


class _SiLU(nn.Module):
    """`nn.SiLU` is compiled, which on a CPU needs a C++ compiler."""

    def __call__(self, x: mx.array) -> mx.array:
        return x * mx.sigmoid(x)


publish("sparse3d_mlx.inner", {"SiLU": _SiLU})


def _checkpoint(
    module: nn.Module, function: Callable[..., mx.array], *arrays: mx.array
) -> mx.array:
    def with_parameters(parameters: dict[str, Any], *arrays: mx.array) -> mx.array:
        # Put back afterwards, or the module would keep the recomputation's stand-ins.
        current = module.trainable_parameters()
        module.update(parameters)
        try:
            return function(*arrays)
        finally:
            module.update(current)

    return mx.checkpoint(with_parameters)(module.trainable_parameters(), *arrays)


PARTS = Parts(
    framework=MLX,
    sparse=MlxSparseTensor,
    var_len=MlxVarLenTensor,
    backend_for=backend_for,
    reduce_rows=reduce_rows,
    parameter=lambda shape, mean, std: mx.random.normal(shape) * std + mean,
    checkpoint=_checkpoint,
    linear=Linear,
    silu=_SiLU,
    group=nn.Module,
    chain=list,
    sequence=list,  # `nn.Sequential` would put `layers.` in the parameter paths.
    sparse_linear=MlxSparseLinear,
    gelu=MlxSparseGELU,
    relu=MlxSparseReLU,
    layer_norm=MlxSparseLayerNorm32,
    batch_norm=MlxSparseBatchNorm,
    convs={1: MlxSparseConv1d, 2: MlxSparseConv2d, 3: MlxSparseConv3d, 4: MlxSparseConv4d},
    inverse_convs={
        1: MlxSparseInverseConv1d,
        2: MlxSparseInverseConv2d,
        3: MlxSparseInverseConv3d,
        4: MlxSparseInverseConv4d,
    },
)
