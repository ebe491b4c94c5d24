"""The tensor classes. Their logic is in the shared layer; this adds MLX's conventions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import mlx.core as mx

from sparse3d_shared._tensors.sparse import SparseBase
from sparse3d_shared._tensors.varlen import VarLenBase

from ._arrays.framework import MLX
from ._pickling import Float64Array

Batch = TypeVar("Batch", bound="MlxVarLenTensor")
Sparse = TypeVar("Sparse", bound="MlxSparseTensor")


class MlxVarLenTensor(VarLenBase[mx.array]):
    """Rows of features, split into samples of any lengths.

    Args:
        feats: (N, *C) features.
        layout: Each sample's slice of the rows, in order. Default: one sample.
    """

    __module__ = "sparse3d_mlx"  # The name that stored tensors carry.
    _framework = MLX

    @property
    def N(self) -> int:
        """The number of rows."""
        return self.feats.shape[0]

    @property
    def device(self) -> mx.Device:
        """The device that operations run on. MLX arrays themselves belong to none."""
        return mx.default_device()

    def astype(self: Batch, dtype: mx.Dtype) -> Batch:
        """With features of this dtype."""
        return self._with_feats(self.feats.astype(dtype))

    def to(self: Batch, dtype: mx.Dtype) -> Batch:
        """`astype`, under PyTorch's name."""
        return self.astype(dtype)

    def type(self: Batch, dtype: mx.Dtype) -> Batch:
        """`astype`, under PyTorch's name."""
        return self.astype(dtype)

    def half(self: Batch) -> Batch:
        """With float16 features."""
        return self.astype(mx.float16)

    def bfloat16(self: Batch) -> Batch:
        """With bfloat16 features."""
        return self.astype(mx.bfloat16)

    def float(self: Batch) -> Batch:
        """With float32 features."""
        return self.astype(mx.float32)

    def double(self: Batch) -> Batch:
        """With float64 features."""
        return self.astype(mx.float64)

    def detach(self: Batch) -> Batch:
        """The same rows, with no gradient to `feats`."""
        return self._with_feats(mx.stop_gradient(self.feats))

    def clone(self: Batch) -> Batch:
        """A copy with features and coordinates of its own, which still shares cached maps."""
        return self._transferred(mx.array(self.feats))

    def _mapped(self: Batch, function: Callable[[mx.array], mx.array]) -> Batch:
        """With `function` of its features. A fused model's stand-ins look at which it is."""
        return self.replace(function(self.feats))

    @classmethod
    def _cat(cls, inputs: Sequence[Any], dim: int) -> Any:
        inputs = list(inputs)
        # A fused model's stand-ins may leave the features where they are.
        lazy_cat = next((x._lazy_cat for x in inputs if hasattr(x, "_lazy_cat")), None)
        joined = None if lazy_cat is None else lazy_cat(inputs, dim)
        return super()._cat(inputs, dim) if joined is None else joined

    def __reduce_ex__(self, protocol: Any) -> Any:
        parts: Any = super().__reduce_ex__(protocol)
        if self.dtype == mx.float64:
            parts[2]["feats"] = Float64Array(self.feats)
        return parts


class MlxSparseTensor(SparseBase[mx.array], MlxVarLenTensor):
    """Features on distinct integer sites.

    Args:
        feats: (N, *C) features, or a dict of "feats" and "coords".
        coords: (N, 1 + D) integer rows (batch, x, y, ...) for 1 to 4 axes, in any order.
        shape: (B, *C). Only B is read; it keeps trailing empty samples.
        spatial_shape: Declares that every site lies in this grid. Strided layers then clip their
            output as dense convolution would.
        scale: The size of a voxel, relative to the finest. Default: 1. Also spelt `_scale`.
        spatial_cache: First entries for `get_spatial_cache`. Also spelt `_spatial_cache`.
        data: A dict of "feats" and "coords", in place of both.
    """

    __module__ = "sparse3d_mlx"

    def __init__(
        self,
        feats: Any = None,
        coords: mx.array | None = None,
        shape: Sequence[int] | None = None,
        *,
        spatial_shape: Any = None,
        scale: Any = None,
        spatial_cache: Mapping[Any, Any] | None = None,
        data: Mapping[str, mx.array] | None = None,
        _scale: Any = None,
        _spatial_cache: Mapping[Any, Any] | None = None,
    ) -> None:
        super().__init__(
            feats,
            coords,
            shape,
            spatial_shape=spatial_shape,
            scale=_scale if scale is None else scale,
            spatial_cache=spatial_cache or _spatial_cache,
            data=data,
        )

    @classmethod
    def full(
        cls, aabb: Sequence[int], dim: Sequence[int], value: Any, dtype: mx.Dtype = mx.float32
    ) -> "MlxSparseTensor":
        """`value` at each site of the inclusive box (x0, y0, ..., x1, y1, ...); `dim` is (B, C)."""
        return cls._full(aabb, dim, mx.array(value, dtype))


def mlx_varlen_cat(inputs: Sequence[Batch], dim: int = 0) -> Batch:
    """Join batches along `dim` 0, or the features of equal layouts along any other."""
    return MlxVarLenTensor._cat(inputs, dim)


def mlx_varlen_unbind(input: Batch, dim: int) -> list[Batch]:
    """The samples for `dim` 0; otherwise the slices of the features along `dim`."""
    MlxVarLenTensor._check_instance("input", input)
    return input.unbind(dim)


def mlx_sparse_cat(inputs: Sequence[Sparse], dim: int = -1) -> Sparse:
    """Join features on the same sites (the default, unlike `sparse_cat`), or batches for 0."""
    return MlxSparseTensor._cat(inputs, dim)


def mlx_sparse_unbind(input: Sparse, dim: int) -> list[Sparse]:
    """The samples for `dim` 0; otherwise the slices of the features along `dim`."""
    MlxSparseTensor._check_instance("input", input)
    return input.unbind(dim)
