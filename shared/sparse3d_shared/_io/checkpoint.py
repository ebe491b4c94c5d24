"""The safetensors files that both frameworks read and write.

Our entries in a file's metadata start with "sparse3d."; all others are the user's. A tensor's file
also holds its pickling state as JSON, with each array replaced by {"array": its name}.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from .._core.checks import type_name
from .drafts import FilePath, checked_path, draft_of
from .model_state import ModelState, listed
from .storage import Storage

Metadata = Mapping[str, str] | None

FILE_FORMAT = "1"
_PREFIX = "sparse3d."
_VERSION, _KIND, _STRUCTURE = (_PREFIX + name for name in ("format", "kind", "structure"))
_WEIGHTS, _SPARSE, _VARLEN = "weights", "sparse tensor", "varlen tensor"


class Files:
    """Saving and loading, through a framework's own reader and writer."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._framework = storage, storage.sparse._framework
        self._classes = {_SPARSE: storage.sparse, _VARLEN: storage.var_len}

    def save_weights(self, module: Any, path: FilePath, metadata: Metadata) -> None:
        model = ModelState(self._storage, module)
        self._save(path, model.arrays, {_KIND: _WEIGHTS} | _checked_metadata(metadata))

    def load_weights(self, module: Any, path: FilePath) -> None:
        model = ModelState(self._storage, module)
        _, stored = self._load(path, [_WEIGHTS])
        if faults := model.faults(stored):
            raise ValueError(
                f"{path} does not match the model, which is unchanged. Build the model with the "
                f"arguments that it had when saved.{listed(faults, limit=20)}"
            )
        model.assign(stored)

    def save_tensor(self, x: Any, path: FilePath, metadata: Metadata) -> None:
        self._classes[_VARLEN]._check_instance("x", x)
        arrays: dict[str, Any] = {}
        structure = json.dumps(self._without_arrays(x.__getstate__(), "", arrays))
        kind = _SPARSE if isinstance(x, self._classes[_SPARSE]) else _VARLEN
        self._save(path, arrays, {_KIND: kind, _STRUCTURE: structure} | _checked_metadata(metadata))

    def load_tensor(self, path: FilePath) -> Any:
        header, arrays = self._load(path, list(self._classes))
        x = object.__new__(self._classes[header[_KIND]])
        try:
            x.__setstate__(_with_arrays(json.loads(header[_STRUCTURE]), arrays))
            x._samples  # noqa: B018 - Checks the rows against the features, batch and extent.
        except (
            ArithmeticError,
            AttributeError,
            LookupError,
            RecursionError,
            TypeError,
            ValueError,
        ) as error:
            raise ValueError(f"{path} does not hold a valid tensor: {error!r}") from error
        return x

    def _without_arrays(self, value: Any, name: str, arrays: dict[str, Any]) -> Any:
        if isinstance(value, self._framework.array_type):
            # Ancestors on the same sites share one array.
            name = next((known for known, array in arrays.items() if array is value), name)
            arrays[name] = value
            return {"array": name}
        if isinstance(value, dict):
            return {
                # A user's cache may hold any object, which only pickle could store.
                key: []
                if key == "user_entries"
                else self._without_arrays(item, f"{name}.{key}".lstrip("."), arrays)
                for key, item in value.items()
            }
        if isinstance(value, (list, tuple)):
            return [self._without_arrays(v, f"{name}.{i}", arrays) for i, v in enumerate(value)]
        if value is None or isinstance(value, (str, int, float)):
            return value
        raise TypeError(
            f"{name} must be a string, a number or a tuple of them to be saved, got "
            f"{type_name(value)}. x.clear_spatial_cache() drops the link that holds it."
        )

    def _save(self, path: FilePath, arrays: dict[str, Any], metadata: dict[str, str]) -> None:
        with draft_of(path) as draft:
            self._storage.write(draft, arrays, {_VERSION: FILE_FORMAT} | metadata)

    def _load(self, path: FilePath, kinds: list[str]) -> tuple[dict[str, str], dict[str, Any]]:
        header = _read_header(path)
        if header.get(_KIND) not in kinds:
            raise ValueError(
                f"{path} holds {header.get(_KIND)!r}, not {kinds[0]!r}. Open a model's file with "
                "load_weights and a tensor's with load_tensor."
            )
        return header, self._storage.read(Path(path))


def read_user_metadata(path: FilePath) -> dict[str, str]:
    return {key: text for key, text in _read_header(path).items() if not key.startswith(_PREFIX)}


def read_any_header(path: FilePath) -> dict[str, str]:
    """The metadata of any library's safetensors file, which must be whole."""
    checked_path(path).open("rb").close()  # For the usual errors, which name the file.
    try:
        with safe_open(os.fspath(path), "np") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a safetensors file ({error}). "
            "Copy or save it again."
        ) from error


def is_ours(header: Mapping[str, str]) -> bool:
    return _VERSION in header


def _read_header(path: FilePath) -> dict[str, str]:
    header = read_any_header(path)
    if not is_ours(header):
        raise ValueError(
            f"{path} has no sparse3d format version. For another library's weights, read it with "
            "safetensors and see load_foreign_weights."
        )
    if header[_VERSION] != FILE_FORMAT:
        raise ValueError(
            f"{path} is in format {header[_VERSION]}, and this version reads format "
            f"{FILE_FORMAT}. Upgrade sparse3d-conv."
        )
    return header


def _with_arrays(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, list):
        return tuple(_with_arrays(item, arrays) for item in value)
    if not isinstance(value, dict):
        return value
    if value.keys() == {"array"}:
        return arrays[value["array"]]
    return {key: _with_arrays(item, arrays) for key, item in value.items()}


def _checked_metadata(metadata: Metadata) -> dict[str, str]:
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata must be a dict of strings, got {type_name(metadata)}.")
    for key, text in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(text, str)):
            raise TypeError(
                f"metadata must map strings to strings, got {key!r}: {text!r}. "
                "Encode other values with json.dumps."
            )
        if key.startswith(_PREFIX):
            raise ValueError(f"metadata keys must not start with {_PREFIX!r}, got {key!r}.")
    return dict(metadata or {})
