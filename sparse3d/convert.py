"""Weights from spconv, MinkowskiEngine and torchsparse, loaded into native layers."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from sparse3d_shared._io.conversion import ConversionReport, Converter, Rename

from ._storage import STORAGE

__all__ = ["ConversionReport", "load_foreign_weights"]


def load_foreign_weights(
    model: nn.Module,
    state_dict: Mapping[str, Any],
    source: str,
    *,
    rename: Rename = None,
    strict: bool = True,
) -> ConversionReport:
    """Load another library's state dict into a model of native layers with the same paths.

    Each layer of the model says what its weight must be, so no layout is guessed from a shape.

    Args:
        model: Keeps its dtypes and devices.
        state_dict: PyTorch tensors or NumPy arrays by key.
        source: "spconv1", "spconv2.1", "spconv2.1-native", "spconv2.2", "spconv2.3", "minkowski"
            or "torchsparse".
        rename: A dict or function from a source key to the key to use in its place.
        strict: Whether a key left over on either side is an error. If not, the rest is loaded.

    Raises:
        ValueError: With `strict`, lists every such key. The model is then unchanged.
    """
    return Converter(STORAGE, model, source).load(state_dict, rename, strict)
