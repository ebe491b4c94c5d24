"""PyTorch's side of saving, loading and converting."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from sparse3d_shared._core.checks import type_name
from sparse3d_shared._io.layouts import Unplaceable
from sparse3d_shared._io.storage import Storage

from ._arrays.framework import TORCH
from ._tensors import SparseTensor, VarLenTensor


class _TorchStorage(Storage):
    sparse, var_len = SparseTensor, VarLenTensor

    def write(self, path: Path, arrays: dict[str, Any], metadata: dict[str, str]) -> None:
        # Copies, since safetensors refuses tied weights and strided views.
        copies = {
            key: array.detach().to("cpu", copy=True).contiguous() for key, array in arrays.items()
        }
        safetensors.torch.save_file(copies, path, metadata)

    def read(self, path: Path) -> dict[str, torch.Tensor]:
        return {key: mapped.clone() for key, mapped in safetensors.torch.load_file(path).items()}

    def contents(self, model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type_name(model)}.")
        arrays = model.state_dict()
        for key, array in arrays.items():
            TORCH.check_array(f"The state dict's {key}", array)
            if array.is_meta:
                raise ValueError(
                    f"The model's {key} is on the meta device, which holds no values. "
                    "Call model.to_empty(device=...) first."
                )
        return arrays, dict(model.named_modules(remove_duplicate=False))

    def assign(self, model: Any, own: dict[str, Any], arrays: Mapping[str, Any]) -> None:
        # A copy keeps the modules' versions; without them they would read an old format.
        state = copy.copy(own)
        state.update(arrays)
        model.load_state_dict(state)

    def other_weight(self, layer: Any, stored: np.ndarray) -> np.ndarray:
        if hasattr(layer, "conv1x1"):
            raise Unplaceable("the layer keeps spconv's own layout; use load_state_dict")
        return stored


STORAGE = _TorchStorage()
