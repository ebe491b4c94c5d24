"""`utils`: joining samples into a batch."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .quantization import as_tensor, floor_cells


def batched_coordinates(
    coords: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None
) -> torch.Tensor:
    """Each sample's (N, D) coordinates after its place in the list; on the CPU by default."""
    if dtype not in (torch.int32, torch.float32):
        raise ValueError(f"dtype must be torch.int32 or torch.float32, got {dtype}.")
    samples = [as_tensor(each) for each in coords]
    if len({each.shape[1:] for each in samples}) != 1 or samples[0].ndim != 2:
        raise ValueError(
            "coords must be a list of (N, D) arrays with one D, got the shapes "
            f"{[tuple(each.shape) for each in samples]}."
        )
    if dtype == torch.int32:
        samples = [floor_cells(each) for each in samples]
    moved = (each.to(dtype).to("cpu" if device is None else device) for each in samples)
    pad = torch.nn.functional.pad
    return torch.cat([pad(each, (1, 0), value=batch) for batch, each in enumerate(moved)])


def sparse_collate(
    coords: Sequence[Any],
    feats: Sequence[Any],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple[Any, ...]:
    """Batched coordinates, features and any labels. Labels other than arrays stay in a list."""
    rows = [len(each) for each in coords], [len(each) for each in feats]
    if rows[0] != rows[1]:
        raise ValueError(f"The samples have {rows[0]} coordinates but {rows[1]} rows of features.")
    if device is None and len(coords) and isinstance(coords[0], torch.Tensor):
        device = coords[0].device
    batch = batched_coordinates(coords, dtype, device), torch.cat([*map(as_tensor, feats)])
    if labels is None:
        return batch
    if isinstance(labels[0], (torch.Tensor, np.ndarray)):
        return *batch, torch.cat([*map(as_tensor, labels)])
    return *batch, list(labels)


def batch_sparse_collate(
    data: Sequence[Sequence[Any]], dtype: torch.dtype = torch.int32, device: Any = None
) -> tuple[Any, ...]:
    """`sparse_collate` for a tuple of (coordinates, features[, labels]) from each sample."""
    coords, feats, *labels = zip(*data, strict=True)
    if len(labels) > 1:
        raise ValueError(f"Each sample must have two or three parts, got {2 + len(labels)}.")
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


class SparseCollation:
    """A DataLoader's `collate_fn`. It drops the samples past a positive `limit_numpoints`."""

    def __init__(
        self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Any = None
    ) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        totals = itertools.accumulate(len(sample[0]) for sample in list_data)
        kept = sum(not 0 < self.limit_numpoints < total for total in totals)
        if kept == 0:
            raise ValueError(f"No sample fits in limit_numpoints={self.limit_numpoints}.")
        if kept < len(list_data):
            logging.getLogger("MinkowskiEngine").warning(
                "Only %d of %d samples fit in limit_numpoints.", kept, len(list_data)
            )
        return batch_sparse_collate(list_data[:kept], self.dtype, self.device)
