"""Models and sparse tensors in safetensors files that MLX can open too."""

from typing import Any

from torch import nn

from sparse3d_shared._io.checkpoint import FilePath, Files, Metadata, read_user_metadata

from ._storage import STORAGE
from ._tensors import VarLenTensor

__all__ = ["load_tensor", "load_weights", "read_metadata", "save_tensor", "save_weights"]


_FILES = Files(STORAGE)


def save_weights(model: nn.Module, path: FilePath, metadata: Metadata = None) -> None:
    """Write the model's parameters and statistics. The file appears whole or not at all.

    Args:
        model: Any module whose state dict holds only tensors.
        path: The file, which is replaced if it exists.
        metadata: Strings to keep beside the weights, for `read_metadata`.
    """
    _FILES.save_weights(model, path, metadata)


def load_weights(model: nn.Module, path: FilePath) -> None:
    """Fill the model from a file of either framework, keeping its dtypes and devices.

    Raises:
        ValueError: The file is damaged, or a key or shape differs. The model is then unchanged.
    """
    _FILES.load_weights(model, path)


def save_tensor(x: VarLenTensor, path: FilePath, metadata: Metadata = None) -> None:
    """Write a `SparseTensor` or `VarLenTensor`, with its scale and its link to finer sites."""
    _FILES.save_tensor(x, path, metadata)


def load_tensor(path: FilePath) -> Any:
    """The `SparseTensor` or `VarLenTensor` that either framework saved, on the CPU."""
    return _FILES.load_tensor(path)


def read_metadata(path: FilePath) -> dict[str, str]:
    """The `metadata` that a file was saved with. Reads no arrays."""
    return read_user_metadata(path)
