"""Weights from spconv, MinkowskiEngine and torchsparse, loaded into native layers."""

from collections.abc import Mapping
from typing import Any

from mlx import nn

from sparse3d_shared._io.conversion import ConversionReport, Converter, Rename

from ._storage import STORAGE

__all__ = ["ConversionReport", "mlx_load_foreign_weights"]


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
    return Converter(STORAGE, model, source).load(state_dict, rename, strict)
