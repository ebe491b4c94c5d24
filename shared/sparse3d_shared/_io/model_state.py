"""A model of either framework, as named arrays that can be checked and then replaced."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._core.framework import Array
from .storage import Storage


class ModelState:
    """A model's contents at one moment.

    Attributes:
        arrays: Parameters and statistics, by their dotted paths.
        layers: Modules, by their dotted paths; the model's own is "".
    """

    def __init__(self, storage: Storage, model: Any) -> None:
        self.storage, self.framework, self._model = storage, storage.sparse._framework, model
        self.arrays, self.layers = storage.contents(model)

    def assign(self, arrays: Mapping[str, Array]) -> None:
        self.storage.assign(self._model, self.arrays, arrays)

    def faults(self, stored: Mapping[str, Array]) -> list[str]:
        """A line for each key that a file lacks, or holds and should not, or that does not fit."""
        faults = [f"{key}: not in the file" for key in self.arrays if key not in stored]
        for key, array in stored.items():
            if fault := self.misfit(key, array.shape, self.framework.is_floating(array)):
                faults.append(f"{key}: {fault}")
        return faults

    def misfit(self, key: str, shape: Sequence[int], is_floating: bool) -> str | None:
        """Why such an array cannot go under `key`, if it cannot."""
        if key not in self.arrays:
            return "not in the model"
        own = self.arrays[key]
        if tuple(shape) != tuple(own.shape):
            return f"has shape {tuple(shape)}, but the model's has {tuple(own.shape)}"
        if is_floating != self.framework.is_floating(own):
            return (
                f"holds {'floats' if is_floating else 'integers'}, but the model's is {own.dtype}"
            )
        return None


def listed(lines: Sequence[str], limit: int | None = None) -> str:
    """Indented lines to end a message."""
    shown = list(lines[:limit])
    if len(shown) < len(lines):
        shown.append(f"... and {len(lines) - len(shown)} more")
    return "".join(f"\n  {line}" for line in shown)
