"""An MLX module as named arrays."""

from collections.abc import Mapping

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from sparse3d_shared._core.checks import type_name
from sparse3d_shared._io.model_state import ModelState

from ._arrays.framework import MLX


class MlxModelState(ModelState):
    framework = MLX

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an mlx.nn.Module, got {type_name(model)}.")
        self._model = model
        self.arrays = dict(tree_flatten(model.parameters()))
        self.layers = dict(model.named_modules())

    def assign(self, arrays: Mapping[str, mx.array]) -> None:
        # On the CPU, since a GPU cannot read float64.
        cast = [(key, a.astype(self.arrays[key].dtype, stream=mx.cpu)) for key, a in arrays.items()]
        mx.eval(cast)
        self._model.load_weights(cast, strict=False)
