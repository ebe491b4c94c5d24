"""The tensor classes. Their logic is in the shared layer; this adds PyTorch's conventions."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from sparse3d_shared._core.checks import Size, checked_sizes
from sparse3d_shared._core.tracing import untraced
from sparse3d_shared._tensors.sparse import SparseBase
from sparse3d_shared._tensors.varlen import VarLenBase

from ._arrays.framework import TORCH
from ._compile import layers as in_graph
from ._compile.attributes import make_traceable
from ._compile.tracing import traces_sites
from ._interop.coo import from_coo, to_coo
from ._interop.functions import call_function
from ._interop.pytree import Structure, register_pytree
from ._interop.transport import register_transport
from ._private import pose_as_dataclass

Batch = TypeVar("Batch", bound="VarLenTensor")
Sparse = TypeVar("Sparse", bound="SparseTensor")


class VarLenTensor(VarLenBase[torch.Tensor]):
    """Rows of features, split into samples of any lengths.

    Args:
        feats: (N, *C) features.
        layout: Each sample's slice of the rows, in order. Default: one sample.
    """

    __module__ = "sparse3d"  # The name that stored tensors carry.
    _framework = TORCH

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        make_traceable(cls)
        register_pytree(cls)
        register_transport(cls)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return call_function(VarLenTensor, func, args, kwargs or {})

    @property
    def shape(self) -> torch.Size:
        """(B, *C)."""
        return torch.Size(super().shape)

    def to(self: Batch, *args: Any, **kwargs: Any) -> Batch:
        """As `torch.Tensor.to`. A dtype applies to the features alone."""
        args = tuple(arg.feats if isinstance(arg, VarLenTensor) else arg for arg in args)
        feats = self.feats.to(*args, **kwargs)
        if feats.device != self.device or kwargs.get("copy"):
            return self._transferred(feats)
        return self._with_feats(feats)

    def type(self: Batch, dtype: Any) -> Batch:
        """With features of this dtype, or of this legacy tensor type."""
        return self.to(self.feats[:0].type(dtype))

    def cpu(self: Batch) -> Batch:
        """With features and coordinates on the CPU."""
        return self.to("cpu")

    def cuda(self: Batch, device: Any = None, non_blocking: bool = False) -> Batch:
        """With features and coordinates on a GPU, which builds its own maps."""
        return self.to(self.feats[:0].cuda(device), non_blocking=non_blocking)

    def half(self: Batch) -> Batch:
        """With float16 features."""
        return self.to(torch.float16)

    def bfloat16(self: Batch) -> Batch:
        """With bfloat16 features."""
        return self.to(torch.bfloat16)

    def float(self: Batch) -> Batch:
        """With float32 features."""
        return self.to(torch.float32)

    def double(self: Batch) -> Batch:
        """With float64 features."""
        return self.to(torch.float64)

    def detach(self: Batch) -> Batch:
        """The same rows, with no gradient to `feats`."""
        return self._with_feats(self.feats.detach())

    def clone(self: Batch) -> Batch:
        """A copy with features and coordinates of its own, which still shares cached maps."""
        return self._transferred(self.feats.clone())

    def sigmoid(self: Batch) -> Batch:
        """`torch.sigmoid(x)`. `nn.functional.sigmoid` calls this method."""
        return self._with_feats(self.feats.sigmoid())

    def tanh(self: Batch) -> Batch:
        """`torch.tanh(x)`. `nn.functional.tanh` calls this method."""
        return self._with_feats(self.feats.tanh())

    def pin_memory(self: Batch) -> Batch:
        """With the features, but not the coordinates, in page-locked memory."""
        return self._with_feats(self.feats.pin_memory())


class SparseTensor(SparseBase[torch.Tensor], VarLenTensor):
    """Features on distinct integer sites.

    Args:
        feats: (N, *C) features, or a dict of "feats" and "coords".
        coords: (N, 1 + D) integer rows (batch, x, y, ...) for 1 to 4 axes, in any order.
        shape: (B, *C). Only B is read; it keeps trailing empty samples.
        spatial_shape: Declares that every site lies in this grid. Strided layers then clip their
            output as dense convolution would.
        scale: The size of a voxel, relative to the finest. Default: 1.
        spatial_cache: First entries for `get_spatial_cache`.
        data: A dict of "feats" and "coords", in place of both.
    """

    __module__ = "sparse3d"

    @property
    def _structure(self) -> Structure:
        return Structure(self)

    def _merged_with(self: Sparse, other: SparseBase) -> Sparse:
        is_derived = self._coordinates.origin is not None or other._coordinates.origin is not None
        merged = in_graph.merged(self, other) if is_derived and traces_sites() else None
        return super()._merged_with(other) if merged is None else merged

    @property
    def spatial_shape(self) -> torch.Size:
        """The declared extent, else the largest coordinate + 1."""
        return torch.Size(super().spatial_shape)

    def to_dense(self, shape: Size | None = None) -> torch.Tensor:
        coordinates = self._coordinates
        extent = coordinates.extent if shape is None else shape
        is_grid = isinstance(extent, (tuple, list)) and len(extent) == coordinates.axes
        if not (traces_sites() and (is_grid or isinstance(extent, int))):
            return super().to_dense(shape)
        extent = checked_sizes("shape", extent, coordinates.axes, 0, 2**31)
        count = in_graph.batch_size(coordinates)
        grid = in_graph.dense(self._feats, coordinates.traced_coords, count, extent)
        axes = list(range(1, 1 + coordinates.axes))
        return grid.permute(0, *range(1 + len(axes), grid.ndim), *axes)

    to_dense.__doc__ = SparseBase.to_dense.__doc__

    @untraced
    def to_sparse_coo(self) -> torch.Tensor:
        """The coalesced (B, *spatial_shape, *C) COO tensor, dense in C. Differentiable."""
        return to_coo(self)

    @classmethod
    @untraced
    def from_sparse_coo(cls: type[Sparse], tensor: torch.Tensor) -> Sparse:
        """The sorted entries of a (B, *spatial, *C) COO tensor, dense in C. Differentiable.

        Entries at one index are summed, as PyTorch defines them. The result declares the extent.
        """
        return from_coo(cls, tensor)

    @classmethod
    def full(
        cls,
        aabb: Sequence[int],
        dim: Sequence[int],
        value: Any,
        dtype: torch.dtype = torch.float32,
        device: Any = None,
    ) -> "SparseTensor":
        """`value` at each site of the inclusive box (x0, y0, ..., x1, y1, ...); `dim` is (B, C)."""
        return cls._full(aabb, dim, torch.as_tensor(value, dtype=dtype, device=device))


def varlen_cat(inputs: Sequence[Batch], dim: int = 0) -> Batch:
    """Join batches along `dim` 0, or the features of equal layouts along any other."""
    return VarLenTensor._cat(inputs, dim)  # type: ignore[return-value]


def varlen_unbind(input: Batch, dim: int) -> list[Batch]:
    """The samples for `dim` 0; otherwise the slices of the features along `dim`."""
    VarLenTensor._check_instance("input", input)
    return input.unbind(dim)


def sparse_cat(inputs: Sequence[Sparse], dim: int = 0) -> Sparse:
    """Join batches along `dim` 0, or features on the same sites along any other."""
    return SparseTensor._cat(inputs, dim)  # type: ignore[return-value]


def sparse_unbind(input: Sparse, dim: int) -> list[Sparse]:
    """The samples for `dim` 0; otherwise the slices of the features along `dim`."""
    SparseTensor._check_instance("input", input)
    return input.unbind(dim)


make_traceable(VarLenTensor)
register_pytree(VarLenTensor)
pose_as_dataclass(VarLenTensor, "feats", "layout")
pose_as_dataclass(SparseTensor, "feats", "_structure")
# Their stored form is plain values and tensors, so `torch.load` can open it with `weights_only`.
torch.serialization.add_safe_globals([VarLenTensor, SparseTensor])
