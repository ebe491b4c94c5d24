"""`utils`: voxelising a cloud, and hashing its cells."""

from typing import Any

import numpy as np
import torch

from sparse3d_shared._geometry.merges import Merge

from .site_lists import Place, first_appearances


def sparse_quantize(
    coordinates: Any,
    features: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Any = "cpu",
) -> Any:
    """The distinct cells of (N, D) points in order of first appearance, each with its first row.

    Returns the cells, then whichever apply of features, labels, index and inverse. A cell whose
    labels differ gets `ignore_label`. Cells and maps are tensors, unless NumPy points have labels.
    """
    if coordinates.ndim != 2:
        raise ValueError(f"coordinates must have shape (N, D), got {tuple(coordinates.shape)}.")
    for name, values in (("features", features), ("labels", labels)):
        if values is not None and len(values) != len(coordinates):
            raise ValueError(f"{name} has {len(values)} rows, coordinates {len(coordinates)}.")
    cells = floor_cells(as_tensor(_divided(coordinates, quantization_size)))
    if labels is None:
        cells = cells.to(device)
    index, inverse = unique_coordinate_map(cells)
    if return_maps_only and labels is None:
        return (index, inverse) if return_inverse else index
    parts: list[Any] = [cells[index]]
    maps: list[Any] = [index] * bool(return_index) + [inverse] * bool(return_inverse)
    if labels is not None:
        parts.append(_agreed(as_tensor(labels).to(index.device), index, inverse, ignore_label))
        if isinstance(coordinates, np.ndarray):
            parts, maps = [each.int().numpy() for each in parts], [each.numpy() for each in maps]
    if features is not None:
        is_array = isinstance(features, np.ndarray)
        parts.insert(1, features[index.cpu().numpy() if is_array else index.to(features.device)])
    return (*parts, *maps) if len(parts + maps) > 1 else parts[0]


def _divided(coordinates: Any, size: Any) -> Any:
    """By the input's own library and precision, since rounding decides some cells."""
    if size is None:
        return coordinates
    sizes = np.array(size.tolist() if hasattr(size, "tolist") else size)
    if sizes.shape not in ((), coordinates.shape[1:]) or not (sizes > 0).all():
        raise ValueError(
            f"quantization_size must be one positive number or {coordinates.shape[1]}, "
            f"got {size!r}."
        )
    if sizes.ndim == 0:
        return coordinates if size == 1 else coordinates / size
    if isinstance(coordinates, np.ndarray):
        return coordinates / np.asarray(size)
    return coordinates / torch.tensor(sizes, dtype=torch.float32, device=coordinates.device)


def _agreed(
    labels: torch.Tensor, index: torch.Tensor, inverse: torch.Tensor, ignore_label: int
) -> torch.Tensor:
    if labels.numel() != len(inverse):
        raise ValueError(f"labels must have shape ({len(inverse)},), got {tuple(labels.shape)}.")
    labels = labels.reshape(-1).to(torch.long if labels.dtype == torch.long else torch.int32)
    agreed = labels[index]
    agreed[inverse[labels != agreed[inverse]]] = ignore_label
    return agreed


def as_tensor(values: Any) -> torch.Tensor:
    """A tensor as it is, or a copy of an array, which may be read-only or reversed."""
    return values if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values))


def floor_cells(coordinates: torch.Tensor) -> torch.Tensor:
    place = Place(coordinates.device, coordinates.shape[1])
    return place.tensor(place.cells(coordinates))


def unique_coordinate_map(
    coordinates: torch.Tensor, tensor_stride: Any = 1
) -> tuple[torch.Tensor, torch.Tensor]:
    """The first of each distinct row, and each row's place among those, whatever the stride."""
    place = Place(coordinates.device, coordinates.shape[1])
    one_sample = place.cells(torch.nn.functional.pad(coordinates, (1, 0)))
    index, inverse = first_appearances(Merge(place.ops, one_sample))
    return place.tensor(index), place.tensor(inverse)


def fnv_hash_vec(arr: np.ndarray) -> np.ndarray:
    """The 64-bit FNV-1 hash of each row, taken a column at a time."""
    hashes = np.full(len(arr), 14695981039346656037, np.uint64)
    for column in _unsigned_columns(arr):
        hashes = hashes * np.uint64(1099511628211) ^ column
    return hashes


def ravel_hash_vec(arr: np.ndarray) -> np.ndarray:
    """Each row's row-major place in the bounding box."""
    hashes = np.zeros(len(arr), np.uint64)
    for column in _unsigned_columns(arr - arr.min(0)):
        hashes = hashes * (column.max() + np.uint64(1)) + column
    return hashes


def _unsigned_columns(arr: np.ndarray) -> np.ndarray:
    if arr.ndim != 2:
        raise ValueError(f"arr must have shape (N, D), got {arr.shape}.")
    # By way of int64, since processors differ on a negative float as an unsigned integer.
    return arr.astype(np.int64).astype(np.uint64).T
