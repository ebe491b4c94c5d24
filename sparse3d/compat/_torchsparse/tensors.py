"""The tensors of every version. They store their arguments untouched; layers check them."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch

from sparse3d_shared._core.checks import Sizes, type_name

from .settings import CURRENT, TensorCacheMode
from .sizes import make_ntuple

Self = TypeVar("Self", bound="_Rows")


class TensorCache:
    def __init__(self) -> None:
        self.cmaps: dict[Sizes, Any] = {}
        self.kmaps: dict[Any, Any] = {}
        self.hashmaps: dict[Sizes, Any] = {}


def _alias(name: str) -> Any:
    return property(lambda x: getattr(x, name), lambda x, value: setattr(x, name, value))


class _Rows:
    """Features and coordinates. Every conversion changes the object, and returns it."""

    F: Any
    C: Any

    def _convert(self: Self, function: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        self.F, self.C = function(self.F), function(self.C)
        return self

    def cpu(self: Self) -> Self:
        return self._convert(lambda array: array.cpu())

    def cuda(self: Self) -> Self:
        return self._convert(lambda array: array.cuda())

    def detach(self: Self) -> Self:
        return self._convert(lambda array: array.detach())

    def to(self: Self, device: Any, non_blocking: bool = True) -> Self:
        # Planning reads coordinates on the host, which would not wait for a copy to arrive.
        return self._convert(lambda a: a.to(device, non_blocking=non_blocking and a.is_pinned()))

    def half(self: Self) -> Self:
        self.F = self.F.half()
        return self


class PointTensor(_Rows):
    def __init__(self, feats: Any, coords: Any, idx_query: Any = None, weights: Any = None) -> None:
        self.F, self.C = feats, coords
        self.idx_query = {} if idx_query is None else idx_query
        self.weights = {} if weights is None else weights
        self.additional_features: dict[str, Any] = {"idx_query": {}, "counts": {}}

    def __add__(self, other: "PointTensor") -> "PointTensor":
        total = PointTensor(self.F + other.F, self.C, self.idx_query, self.weights)
        total.additional_features = self.additional_features
        return total


class Voxels(_Rows):
    """What 2.1's `SparseTensor` shares with that of 1.4 and 2.0."""

    # Whether coordinates are (x, y, z, batch) on the finest grid, or (batch, x, y, z) in strides.
    _is_batch_last: ClassVar[bool]

    F, C = _alias("feats"), _alias("coords")

    def __init__(self, feats: Any, coords: Any, stride: Any = 1) -> None:
        self.feats, self.coords, self.stride = feats, coords, make_ntuple(stride, 3)

    @property
    def s(self) -> Sizes:
        return self.stride

    @s.setter
    def s(self, stride: Any) -> None:
        self.stride = make_ntuple(stride, 3)

    @property
    def _maps(self) -> dict[Any, Any]:
        """`kmaps`, which models hand from tensor to tensor. It holds all that layers plan."""
        raise NotImplementedError

    def _with_feats(self, feats: torch.Tensor) -> Any:
        """A tensor of the library's own class, with these coordinates and caches."""
        raise NotImplementedError

    def __add__(self, other: "Voxels") -> Any:
        return self._with_feats(self.feats + other.feats)


class SparseTensor14(Voxels):
    _is_batch_last = True

    def __init__(self, feats: Any, coords: Any, stride: Any = 1) -> None:
        super().__init__(feats, coords, stride)
        self.cmaps: dict[Sizes, torch.Tensor] = {}
        self.kmaps: dict[Any, Any] = {}

    @property
    def _maps(self) -> dict[Any, Any]:
        return self.kmaps

    def _with_feats(self, feats: torch.Tensor) -> "SparseTensor14":
        twin = object.__new__(SparseTensor14)
        twin.feats, twin.coords, twin.stride = feats, self.coords, self.stride
        twin.cmaps, twin.kmaps = self.cmaps, self.kmaps
        return twin


USE_14 = (
    "For a model written for torchsparse 1.4 or 2.0, name that version: "
    "`sparse3d run --torchsparse 1.4`, or `install('torchsparse', version='1.4')`."
)


class _OnlyIn14:
    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:  # Tools that list a class's members ask for each.
            return self
        raise AttributeError(f"In torchsparse 2.1, cmaps and kmaps are in _caches. {USE_14}")


class SparseTensor(Voxels):
    _is_batch_last = False

    cmaps = kmaps = _OnlyIn14()

    def __init__(self, feats: Any, coords: Any, stride: Any = 1, spatial_range: Any = None) -> None:
        super().__init__(feats, coords, stride)
        self.spatial_range = (
            None if spatial_range is None else make_ntuple(spatial_range, len(spatial_range))
        )
        self._caches = TensorCache()
        if CURRENT.tensor_cache_mode is TensorCacheMode.GLOBAL_TENSOR_CACHE:
            self._caches = CURRENT.global_tensor_cache = CURRENT.global_tensor_cache or self._caches

    @property
    def _maps(self) -> dict[Any, Any]:
        return self._caches.kmaps

    def _with_feats(self, feats: torch.Tensor) -> "SparseTensor":
        twin = object.__new__(SparseTensor)
        twin.feats, twin.coords, twin.stride = feats, self.coords, self.stride
        twin.spatial_range, twin._caches = self.spatial_range, self._caches
        return twin

    def dense(self) -> torch.Tensor:
        return to_dense(self.feats, self.coords, self.spatial_range)


def to_dense(feats: torch.Tensor, coords: torch.Tensor, spatial_range: Any) -> torch.Tensor:
    """The channels-last (B, X, Y, Z, C) array."""
    if spatial_range is None:
        raise ValueError("dense needs a spatial_range. Give the tensor one: (B, X, Y, Z).")
    cells, shape = coords.long(), make_ntuple(spatial_range, 4)
    outside = ((cells < 0) | (cells >= cells.new_tensor(shape))).any(1)
    if outside.any():
        raise ValueError(f"coords {cells[outside][0].tolist()} lie outside spatial_range {shape}.")
    return feats.new_zeros((*shape, feats.shape[1])).index_put_(cells.unbind(1), feats)


def check_tensor(x: Any, kind: type = Voxels) -> None:
    if not isinstance(x, Voxels):
        raise TypeError(f"The input must be torchsparse's SparseTensor, got {type_name(x)}.")
    if not isinstance(x, kind):
        versions = ("2.1", "1.4 or 2.0") if x._is_batch_last else ("1.4 or 2.0", "2.1")
        raise TypeError("This layer is torchsparse {}'s, but the input is {}'s.".format(*versions))


def fapply(input: Voxels, fn: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    check_tensor(input)
    return input._with_feats(fn(input.feats, *args, **kwargs))


def cat(inputs: Sequence[Voxels]) -> Any:
    """Joins channels row by row. As in torchsparse, the result has no `spatial_range`."""
    joined = fapply(inputs[0], lambda _: torch.cat([x.feats for x in inputs], 1))
    if isinstance(joined, SparseTensor):
        joined.spatial_range = None
    return joined
