"""What saving, loading and converting need from a front end."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from .._core.framework import Array
from .._tensors.varlen import VarLenBase


class Storage(ABC):
    sparse: ClassVar[type[VarLenBase]]
    var_len: ClassVar[type[VarLenBase]]

    @abstractmethod
    def write(self, path: Path, arrays: dict[str, Array], metadata: dict[str, str]) -> None:
        """Write a safetensors file."""

    @abstractmethod
    def read(self, path: Path) -> dict[str, Array]:
        """A safetensors file's arrays, which no longer depend on the file."""

    @abstractmethod
    def contents(self, model: Any) -> tuple[dict[str, Array], dict[str, Any]]:
        """A model's parameters and statistics, then its modules, by their dotted paths."""

    @abstractmethod
    def assign(self, model: Any, own: dict[str, Array], arrays: Mapping[str, Array]) -> None:
        """Copy in arrays that fit, cast to the dtypes and devices of the model's `own`."""

    @abstractmethod
    def other_weight(self, layer: Any, stored: np.ndarray) -> np.ndarray:
        """The weight of a layer that is no native convolution, from PyTorch's layout."""

    def readable(self, value: Any) -> Any:
        """A value of a foreign state dict, through NumPy if only this framework can read it."""
        return value
