"""`mlx_fuse`, and MLX's side of a fused model."""

from typing import Any, TypeVar

import mlx.core as mx
from mlx import nn

from sparse3d_shared._core.checks import type_name
from sparse3d_shared._core.naming import publish
from sparse3d_shared._fusion.copying import copy_with_closures
from sparse3d_shared._fusion.layer import FusedLayer
from sparse3d_shared._fusion.model import FusedModel, fused_copy
from sparse3d_shared._layers.convolution import ConvSettings

from .layer import FusedConvolution

Model = TypeVar("Model", bound=nn.Module)


def mlx_fuse(model: Model, /, *example_args: Any, **example_kwargs: Any) -> Model:
    """A copy of `model` for inference. See `sparse3d.fuse`.

    It fuses what is done to whole sparse tensors: layers, sums and `mlx_sparse_cat`. What a model
    does to `x.feats` by hand runs as it is.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an mlx.nn.Module, got {type_name(model)}.")

    def run_example(rehearsal: nn.Module) -> None:
        args, kwargs = _clone((example_args, example_kwargs))
        state: Any = mx.random.state
        high, low = state[0].tolist()  # A seed is the two halves of a state.
        try:
            rehearsal(*args, **kwargs)
        finally:
            mx.random.seed(high << 32 | low)

    return fused_copy(model, _FusedModule, _clone, _attach_layers, run_example)


def blank_fused_model(unfused: type) -> Any:
    """An empty fused model of this class, for a pickle to fill."""
    return _FusedModule._blank(unfused)


publish("sparse3d_mlx.inner", {"blank_fused_model": blank_fused_model})


class _FusedModule(FusedModel, nn.Module):
    _entry = "__call__"
    _rebuild = staticmethod(blank_fused_model)


def _attach_layers(model: nn.Module) -> list[FusedLayer]:
    layers: dict[int, FusedLayer] = {}  # `modules` lists a shared one each time.
    for module in model.modules():
        if isinstance(module, ConvSettings):
            module._convolve = layers.setdefault(id(module), FusedConvolution())
    return list(layers.values())


def _clone(value: Any) -> Any:
    return copy_with_closures(value, (nn.Module, mx.array))
