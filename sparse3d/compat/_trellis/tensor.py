"""Version 1's tensor, and its functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import sparse3d
from sparse3d_shared._geometry.samples import Samples
from sparse3d_shared._tensors.sample_math import take_repeatedly

from ..._arrays.framework import TORCH
from ..._compile.tracing import untraced
from .._spconv.duplicates import to_dense


class SparseTensor(sparse3d.SparseTensor):
    """Also takes a `layout`, which is checked and then derived from the coordinates as usual."""

    def __init__(
        self,
        feats: Any = None,
        coords: torch.Tensor | None = None,
        shape: Sequence[int] | None = None,
        layout: Sequence[slice] | None = None,
        **options: Any,
    ) -> None:
        if shape is None and layout is not None:
            shape = (len(layout),)
        super().__init__(feats, coords, shape, **options)
        if layout is not None:
            lengths = Samples.from_layout(layout, len(self.feats)).lengths
            if lengths != self._samples.lengths:
                raise ValueError(
                    f"layout has samples of {lengths[:8]} rows, but coords has "
                    f"{self._samples.lengths[:8]}. Leave layout out."
                )

    @untraced
    def dense(self) -> torch.Tensor:
        return to_dense(self)


def sparse_batch_broadcast(input: sparse3d.SparseTensor, other: torch.Tensor) -> torch.Tensor:
    """An array like `input.feats` in which each row is `other[its sample]`."""
    feats, rows = input.feats, take_repeatedly(TORCH, other, input.batch_broadcast_map)
    rows = rows.reshape(len(rows), *(1,) * (feats.ndim - rows.ndim), *rows.shape[1:])
    return rows.to(feats.dtype).expand_as(feats).contiguous()


def sparse_batch_op(
    input: sparse3d.SparseTensor, other: torch.Tensor, op: Callable[..., torch.Tensor] = torch.add
) -> sparse3d.SparseTensor:
    return input.replace(op(input.feats, sparse_batch_broadcast(input, other)))
