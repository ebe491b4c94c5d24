"""A PyTorch module as named arrays."""

import copy
from collections.abc import Mapping

import torch
from torch import nn

from sparse3d_shared._core.checks import type_name
from sparse3d_shared._io.model_state import ModelState

from ._arrays.framework import TORCH


class TorchModelState(ModelState):
    framework = TORCH

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type_name(model)}.")
        self._model = model
        self.arrays = model.state_dict()
        self.layers = dict(model.named_modules(remove_duplicate=False))
        for key, array in self.arrays.items():
            TORCH.check_array(f"The state dict's {key}", array)
            if array.is_meta:
                raise ValueError(
                    f"The model's {key} is on the meta device, which holds no values. "
                    "Call model.to_empty(device=...) first."
                )

    def assign(self, arrays: Mapping[str, torch.Tensor]) -> None:
        # A copy keeps the modules' versions; without them they would read an old format.
        state = copy.copy(self.arrays)
        state.update(arrays)
        self._model.load_state_dict(state)
