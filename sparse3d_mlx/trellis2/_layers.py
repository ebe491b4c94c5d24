"""What the models share: their precision, their outer layers and how their weights start."""

from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx
from mlx import nn

from sparse3d_shared._core.checks import check_choice
from sparse3d_shared._core.naming import publish

from .._arrays.framework import MLX
from .._convolution import MlxSparseConv3d
from .._norms import MlxSparseLayerNorm
from .._pointwise import MlxSparseLinear
from .._tensors import MlxSparseTensor

_DTYPES = {
    **dict.fromkeys(["float32", "fp32", "f32"], mx.float32),
    **dict.fromkeys(["float16", "fp16", "f16"], mx.float16),
    **dict.fromkeys(["bfloat16", "bf16"], mx.bfloat16),
}
_PRODUCTS = nn.Linear, nn.QuantizedLinear, MlxSparseConv3d


class Model(nn.Module):
    """Blocks that may run in half precision, between layers that keep their own dtype."""

    blocks: list[Any]

    @property
    def dtype(self) -> mx.Dtype:
        """What the blocks compute in. `convert_to` and `set_dtype` change it."""
        # A quantized layer's weight is packed into integers, but its bias is not.
        return next((layer.bias.dtype for layer in self._products()), mx.float32)

    def convert_to(self, dtype: mx.Dtype | str) -> None:
        """Cast the blocks' linear layers and convolutions, and leave all else as it is."""
        if not isinstance(dtype, mx.Dtype):
            check_choice("dtype", dtype, tuple(_DTYPES))
            dtype = _DTYPES[dtype]
        if not mx.issubdtype(dtype, mx.floating):
            raise TypeError(f"dtype must be floating, got {dtype}. See mlx.nn.quantize.")
        for layer in self._products():
            layer.set_dtype(dtype)

    def convert_to_fp16(self) -> None:
        """`convert_to` float16."""
        self.convert_to(mx.float16)

    def convert_to_fp32(self) -> None:
        """`convert_to` float32."""
        self.convert_to(mx.float32)

    def _all_blocks(self) -> Iterable[nn.Module]:
        return self.blocks

    def _products(self) -> Iterable[Any]:
        layers = (layer for block in self._all_blocks() for layer in block.modules())
        return (layer for layer in layers if isinstance(layer, _PRODUCTS))


class UnquantizedLinear(MlxSparseLinear):
    """A model's first or last layer, or one that chooses sites. It casts its input to its dtype.

    `mlx.nn.quantize` leaves it alone: it is small, and its errors would reach every voxel.
    """

    def __call__(self, input: Any) -> Any:
        return super().__call__(input.astype(self.weight.dtype))

    def to_quantized(self, *args: Any, **kwargs: Any) -> Any:
        """This layer itself."""
        return self


publish("sparse3d_mlx.inner", {"UnquantizedLinear": UnquantizedLinear})


def check_input(name: str, x: Any, channels: int) -> None:
    MlxSparseTensor._check_instance(name, x)
    if x.feats.shape[1:] != (channels,):
        raise ValueError(f"{name} must have (N, {channels}) features, got {x.feats.shape}.")
    MLX.check_floating(name, x.feats)


def normalise_and_project(x: MlxSparseTensor, layer: UnquantizedLinear) -> MlxSparseTensor:
    """A model's last steps: a layer norm with no parameters, in float32 at least, and `layer`."""
    norm = MlxSparseLayerNorm(layer.in_features, 1e-5, elementwise_affine=False)
    return layer(norm(x.replace(MLX.widened(x.feats))))


def initialise(module: nn.Module, draw: Callable[..., mx.array]) -> None:
    """Give each linear layer in `module` a weight from `draw`, and a bias of zeros."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            layer.weight, layer.bias = draw(layer.weight), mx.zeros_like(layer.bias)


def zeroed(layer: Any) -> Any:
    return layer.apply(mx.zeros_like)
