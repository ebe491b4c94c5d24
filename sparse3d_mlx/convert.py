"""Weights from spconv, MinkowskiEngine and torchsparse, loaded into native layers."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from sparse3d_shared._io.conversion import ConversionReport, Converter, Rename

from ._arrays.bridge import to_numpy
from ._arrays.framework import MLX
from ._model_state import MlxModelState

__all__ = ["ConversionReport", "mlx_load_foreign_weights"]


class _MlxConverter(Converter):
    def to_numpy(self, value: Any) -> np.ndarray:
        if isinstance(value, mx.array):
            value = to_numpy(MLX.widened(value))
        return super().to_numpy(value)

    def other_weight(self, layer: Any, stored: np.ndarray) -> np.ndarray:
        # MLX's dense convolutions are all (C_out, *kernel, C_in).
        if stored.ndim < 3:
            return stored
        if isinstance(layer, (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)):
            return np.moveaxis(stored, 0, -1)
        is_dense = isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.Conv3d))
        return np.moveaxis(stored, 1, -1) if is_dense else stored


def mlx_load_foreign_weights(
    model: nn.Module,
    state_dict: Mapping[str, Any],
    source: str,
    *,
    rename: Rename = None,
    strict: bool = True,
) -> ConversionReport:
    """Load another library's state dict. See `sparse3d.convert.load_foreign_weights`.

    The values may be MLX arrays too.
    """
    return _MlxConverter(MlxModelState(model), source).load(state_dict, rename, strict)
