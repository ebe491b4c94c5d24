"""Batching sparse tensors, with whatever comes beside them."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from sparse3d_shared._core.checks import type_name

from ._tensors import MlxVarLenTensor, mlx_varlen_cat

__all__ = ["mlx_collate"]

_KINDS: tuple[Any, ...] = (
    MlxVarLenTensor,
    (mx.array, np.ndarray, np.number, np.bool_, numbers.Number),
    (str, bytes),
    Mapping,
    (tuple, list),
)


def mlx_collate(samples: Iterable[Any]) -> Any:
    """One batch from samples of one structure, as `sparse3d.data.collate` makes it.

    Sparse and variable-length tensors are joined, arrays and numbers are stacked into an MLX array,
    and strings are listed. They may be nested in tuples, lists and dicts. Give per-voxel labels as
    `x.replace(labels)` or `MlxVarLenTensor(labels)`, so that they are joined and not stacked.
    """
    if isinstance(samples, (MlxVarLenTensor, Mapping)):
        raise TypeError(f"samples must be a list, got one {type_name(samples)}. Put it in a list.")
    samples = list(samples)
    if not samples:
        raise ValueError("samples must hold at least one item, got none.")
    return _collated(samples, "sample")


def _collated(items: list[Any], path: str) -> Any:
    _check_alike(items, path)
    first = items[0]
    if isinstance(first, MlxVarLenTensor):
        return mlx_varlen_cat(items)
    if isinstance(first, (str, bytes)):
        return items
    if isinstance(first, Mapping):
        return {key: _collated([item[key] for item in items], f"{path}[{key!r}]") for key in first}
    if isinstance(first, (tuple, list)):
        columns = enumerate(zip(*items, strict=True))
        fields = [_collated(list(column), f"{path}[{number}]") for number, column in columns]
        return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
    if any(isinstance(item, mx.array) for item in items):
        return mx.stack([mx.array(item) for item in items])
    return mx.array(np.stack(items))


def _check_alike(items: list[Any], path: str) -> None:
    kind = next((kind for kind in _KINDS if isinstance(items[0], kind)), ())
    if not all(isinstance(item, kind) for item in items):
        raise TypeError(
            f"Each {path} must be the same one of a tensor, an array or number, a string, a dict "
            f"and a tuple or list; got {sorted(set(map(type_name, items)))}."
        )
    expected = _outline(items[0])
    for item in items:
        if _outline(item) != expected:
            raise ValueError(
                f"Each {path} must have the same keys, length or shape, got {expected} and "
                f"{_outline(item)}. Wrap an array with a row for each point in MlxVarLenTensor."
            )


def _outline(item: Any) -> Any:
    if isinstance(item, Mapping):
        return set(item)
    if isinstance(item, (tuple, list)):
        return len(item)
    return tuple(item.shape) if isinstance(item, (mx.array, np.ndarray)) else ()
