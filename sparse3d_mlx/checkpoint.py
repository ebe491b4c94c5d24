"""Models and sparse tensors in safetensors files that PyTorch can open too."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import safetensors.numpy
from mlx import nn

from sparse3d_shared._io.checkpoint import FilePath, Files, Metadata, read_user_metadata

from ._arrays.bridge import from_numpy, to_numpy
from ._model_state import MlxModelState
from ._tensors import MlxSparseTensor, MlxVarLenTensor

__all__ = [
    "mlx_load_tensor",
    "mlx_load_weights",
    "mlx_read_metadata",
    "mlx_save_tensor",
    "mlx_save_weights",
]


# safetensors' names for MLX's dtypes.
_DTYPES = {"BOOL": mx.bool_, "BF16": mx.bfloat16, "C64": mx.complex64} | {
    f"{kind[0].upper()}{bits}": getattr(mx, f"{kind}{bits}")
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}


class _MlxFiles(Files):
    """MLX's own reader and writer lack float64, and NumPy lacks bfloat16."""

    def write(self, path: Path, arrays: dict[str, Any], metadata: dict[str, str]) -> None:
        dtypes = {array.dtype for array in arrays.values()}
        if mx.bfloat16 not in dtypes:
            views = {key: np.asarray(to_numpy(array), order="C") for key, array in arrays.items()}
            safetensors.numpy.save_file(views, path, metadata)
        elif mx.float64 in dtypes:
            raise TypeError("MLX cannot save float64 beside bfloat16. Cast one to float32.")
        else:
            with path.open("wb") as file:
                mx.save_safetensors(file, arrays, metadata)

    def read(self, path: Path) -> dict[str, mx.array]:
        arrays, entries = {}, safetensors.deserialize(path.read_bytes())
        while entries:
            key, entry = entries.pop()
            if entry["dtype"] not in _DTYPES:
                raise ValueError(
                    f"{key} in {path} is {entry['dtype']}, which MLX lacks. Cast it before saving."
                )
            dtype = _DTYPES[entry["dtype"]]
            bits = from_numpy(np.frombuffer(entry["data"], f"<u{dtype.size}"))
            arrays[key] = bits.view(dtype, stream=mx.cpu).reshape(entry["shape"], stream=mx.cpu)
        mx.eval(arrays)
        return arrays


_FILES = _MlxFiles(MlxSparseTensor, MlxVarLenTensor)


def mlx_save_weights(model: nn.Module, path: FilePath, metadata: Metadata = None) -> None:
    """Write the model's parameters and statistics. See `sparse3d.checkpoint.save_weights`."""
    _FILES.save_weights(MlxModelState(model), path, metadata)


def mlx_load_weights(model: nn.Module, path: FilePath) -> None:
    """Fill the model from a file of either framework. See `sparse3d.checkpoint.load_weights`."""
    _FILES.load_weights(MlxModelState(model), path)


def mlx_save_tensor(x: MlxVarLenTensor, path: FilePath, metadata: Metadata = None) -> None:
    """Write a sparse or variable-length tensor, with its scale and its link to finer sites."""
    _FILES.save_tensor(x, path, metadata)


def mlx_load_tensor(path: FilePath) -> Any:
    """The `MlxSparseTensor` or `MlxVarLenTensor` that either framework saved."""
    return _FILES.load_tensor(path)


def mlx_read_metadata(path: FilePath) -> dict[str, str]:
    """The `metadata` that a file was saved with. Reads no arrays."""
    return read_user_metadata(path)
