"""MLX's side of saving, loading and converting."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import safetensors.numpy
from mlx import nn
from mlx.utils import tree_flatten

from sparse3d_shared._core.checks import type_name
from sparse3d_shared._io.storage import Storage

from ._arrays.bridge import from_numpy, to_numpy
from ._arrays.framework import MLX
from ._tensors import MlxSparseTensor, MlxVarLenTensor

# safetensors' names for MLX's dtypes.
_DTYPES = {"BOOL": mx.bool_, "BF16": mx.bfloat16, "C64": mx.complex64} | {
    f"{kind[0].upper()}{bits}": getattr(mx, f"{kind}{bits}")
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}


class _MlxStorage(Storage):
    """MLX's own reader and writer lack float64, and NumPy lacks bfloat16."""

    sparse, var_len = MlxSparseTensor, MlxVarLenTensor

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

    def contents(self, model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an mlx.nn.Module, got {type_name(model)}.")
        return dict(tree_flatten(model.parameters())), dict(model.named_modules())

    def assign(self, model: Any, own: dict[str, Any], arrays: Mapping[str, Any]) -> None:
        # On the CPU, since a GPU cannot read float64.
        cast = [(key, a.astype(own[key].dtype, stream=mx.cpu)) for key, a in arrays.items()]
        mx.eval(cast)
        model.load_weights(cast, strict=False)

    def readable(self, value: Any) -> Any:
        return to_numpy(MLX.widened(value)) if isinstance(value, mx.array) else value

    def other_weight(self, layer: Any, stored: np.ndarray) -> np.ndarray:
        # MLX's dense convolutions are all (C_out, *kernel, C_in).
        if stored.ndim < 3:
            return stored
        if isinstance(layer, (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)):
            return np.moveaxis(stored, 0, -1)
        is_dense = isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.Conv3d))
        return np.moveaxis(stored, 1, -1) if is_dense else stored


STORAGE = _MlxStorage()
