"""Models and sparse tensors in safetensors files that PyTorch can open too."""

from typing import Any

from mlx import nn

from sparse3d_shared._io.checkpoint import FilePath, Files, Metadata, read_user_metadata

from ._storage import STORAGE
from ._tensors import MlxVarLenTensor

__all__ = [
    "mlx_load_tensor",
    "mlx_load_weights",
    "mlx_read_metadata",
    "mlx_save_tensor",
    "mlx_save_weights",
]


_FILES = Files(STORAGE)


def mlx_save_weights(model: nn.Module, path: FilePath, metadata: Metadata = None) -> None:
    """Write the model's parameters and statistics. See `sparse3d.checkpoint.save_weights`."""
    _FILES.save_weights(model, path, metadata)


def mlx_load_weights(model: nn.Module, path: FilePath) -> None:
    """Fill the model from a file of either framework. See `sparse3d.checkpoint.load_weights`."""
    _FILES.load_weights(model, path)


def mlx_save_tensor(x: MlxVarLenTensor, path: FilePath, metadata: Metadata = None) -> None:
    """Write a sparse or variable-length tensor, with its scale and its link to finer sites."""
    _FILES.save_tensor(x, path, metadata)


def mlx_load_tensor(path: FilePath) -> Any:
    """The `MlxSparseTensor` or `MlxVarLenTensor` that either framework saved."""
    return _FILES.load_tensor(path)


def mlx_read_metadata(path: FilePath) -> dict[str, str]:
    """The `metadata` that a file was saved with. Reads no arrays."""
    return read_user_metadata(path)
