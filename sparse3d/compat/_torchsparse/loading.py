"""What torchsparse's data loaders call: quantising a cloud, and joining samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .tensors import SparseTensor, SparseTensor14, Voxels, check_tensor


def ravel_hash(x: np.ndarray) -> np.ndarray:
    """Each row's rank among the cells of the bounding box."""
    if len(x) == 0:
        return np.zeros(0, np.uint64)
    cells = (x - x.min(0).astype(np.result_type(x, np.int64))).astype(np.int64)
    return np.ravel_multi_index(tuple(cells.T), cells.max(0) + 1).astype(np.uint64)


def sparse_quantize(
    coords: Any, voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    """The distinct cells in order; on request the first point of each, and each point's cell."""
    sizes = np.broadcast_to(voxel_size, 3)
    cells = np.floor(np.asarray(coords) / sizes)
    if cells.ndim != 2 or not (np.abs(cells) < 2**31).all():
        raise ValueError("coords must be (N, 3) and finite, with cells that fit in int32.")
    cells = cells.astype(np.int32)
    _, firsts, inverse = np.unique(ravel_hash(cells), return_index=True, return_inverse=True)
    asked = [firsts] * bool(return_index) + [inverse] * bool(return_inverse)
    return [cells[firsts], *asked] if asked else cells[firsts]


def sparse_quantize_14(coords: Any, voxel_size: Any = 1, **returns: bool) -> Any:
    """The same, with the cells moved to start at 0."""
    result = sparse_quantize(coords, voxel_size, **returns)
    cells = result[0] if isinstance(result, list) else result
    if len(cells):
        cells -= cells.min(0)
    return result


def sparse_collate(inputs: Sequence[Voxels]) -> Any:
    """One tensor from samples with three columns of coordinates, which may be NumPy's."""
    for x in inputs:
        check_tensor(x)
    if len(strides := {x.stride for x in inputs}) != 1:
        raise ValueError(f"The samples must have one stride, got {strides}.")
    is_batch_last, coords = inputs[0]._is_batch_last, []
    for number, x in enumerate(inputs):
        cells = _tensor(x.coords)
        batch = cells.new_full((len(cells), 1), number, dtype=torch.int32)
        coords.append(torch.cat((cells, batch) if is_batch_last else (batch, cells), 1))
    kind = SparseTensor14 if is_batch_last else SparseTensor
    return kind(torch.cat([_tensor(x.feats) for x in inputs]), torch.cat(coords), *strides)


def sparse_collate_fn(inputs: list[Any]) -> Any:
    """Joins dictionaries key by key. Other samples stay a list."""
    if not isinstance(inputs[0], dict):
        return inputs
    return {key: _joined([sample[key] for sample in inputs]) for key in inputs[0]}


def _joined(values: list[Any]) -> Any:
    if isinstance(values[0], (np.ndarray, torch.Tensor)):
        return torch.stack([_tensor(value) for value in values])
    return sparse_collate(values) if isinstance(values[0], Voxels) else sparse_collate_fn(values)


def _tensor(array: Any) -> torch.Tensor:
    return array if isinstance(array, torch.Tensor) else torch.from_numpy(np.array(array))
