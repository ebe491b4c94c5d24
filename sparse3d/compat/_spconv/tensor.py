"""spconv's tensor class."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from sparse3d_shared._core.checks import MAX_AXES, check_batch_size, checked_int, type_name
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry

from ..._arrays.framework import TORCH
from ..._compile.tracing import is_traced, untraced
from ..._private import assume
from ..._tensors import SparseTensor
from .duplicates import to_dense
from .leniency import warn_of_refusal
from .pairs import Pairs
from .sites import Sites, find, in_use
from .symbolic import recorded_call
from .timer import CUDAKernelTimer


@dataclass(frozen=True)
class IndiceData:
    """What an `indice_key` names: a layer's geometry and the sites on both of its sides."""

    kind: str  # "submanifold", "strided" or "transposed".
    window: KernelGeometry  # Released pickles hold this name.
    inputs: Sites
    outputs: Sites
    device: torch.device | None = None  # The layer's. After unpickling, the sites' is used.

    def __getattr__(self, name: str) -> Any:
        """spconv's own fields, made on each call."""
        if name not in _FIELDS:
            raise AttributeError(
                f"sparse3d's indice_dict entries provide {', '.join(_FIELDS)}, but no {name}."
            )
        field = _FIELDS[name](self)
        return field.to(self.device) if isinstance(field, torch.Tensor) else field

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"window": _sizes(self.window), "device": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "window" in state:  # spconv's own pickles lack it, and the tensor drops those records.
            vars(self).update(state, window=_stored_geometry(state["window"]))


def _size_field(name: str) -> Callable[[IndiceData], list[int]]:
    return lambda record: list(getattr(record.window, name)[-len(record.inputs.shape) :])


def _pairs_field(make: Callable[[Pairs], torch.Tensor]) -> Callable[[IndiceData], torch.Tensor]:
    return lambda record: make(
        Pairs.of_layer(record.kind, record.window, record.inputs.rows, record.outputs.rows)
    )


_FIELDS: dict[str, Callable[[IndiceData], Any]] = {
    "indices": lambda record: record.inputs.copied_indices(),
    "out_indices": lambda record: record.outputs.copied_indices(),
    "spatial_shape": lambda record: list(record.inputs.shape),
    "out_spatial_shape": lambda record: list(record.outputs.shape),
    "is_subm": lambda record: record.kind == "submanifold",
    "ksize": _size_field("kernel"),
    **{name: _size_field(name) for name in ("stride", "padding", "dilation")},
    **{
        make.__name__: _pairs_field(make)
        for make in (Pairs.indice_pairs, Pairs.indice_pair_num, Pairs.pair_fwd, Pairs.pair_bwd)
    },
}


def _sizes(window: KernelGeometry) -> tuple[Any, ...]:
    return window.kernel, window.stride, window.padding, window.dilation


def _stored_geometry(stored: Any) -> KernelGeometry:
    """A geometry from the tuples that pickles hold. Release 0.1.0 stored the object itself."""
    return KernelGeometry.strided(*(stored if isinstance(stored, tuple) else _sizes(stored)))


class SparseConvTensor:
    """(N, C) features on (N, 1 + ndim) integer indices, whose first column is the sample.

    `indices`, `spatial_shape` and `batch_size` may be assigned or edited at any time.
    """

    # Models copy these from tensor to tensor. Nothing here reads them.
    thrust_allocator: Any = None
    int8_scale: Any = None
    _timer = CUDAKernelTimer()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        proxy = recorded_call(cls, *args, **kwargs)
        return object.__new__(cls) if proxy is None else proxy

    def __init__(
        self,
        features: torch.Tensor,
        indices: torch.Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Any = None,
        voxel_num: Any = None,
        indice_dict: dict[Hashable, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: Any = None,
    ) -> None:
        self._features, self.indices = features, indices
        self.spatial_shape = [int(size) for size in spatial_shape]
        self.batch_size = batch_size = _recorded_count(batch_size)
        self.grid = torch.Tensor() if grid is None else grid
        self.voxel_num = voxel_num
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.benchmark, self.force_algo = benchmark, force_algo
        self.benchmark_record: dict[str, Any] = {}
        grid = self._checked_grid()
        if batch_size == 0:
            warn_of_refusal("batch_size must be 1 or more.")
        # Held from now, since the tensor that this one is rebuilt from may soon be gone.
        self._likely = None if TORCH.is_recording() else in_use(indices, *grid)

    @property
    def features(self) -> torch.Tensor:
        return self._features

    @features.setter
    def features(self, value: torch.Tensor) -> None:
        raise ValueError("features cannot be assigned. Use x = x.replace_feature(features).")

    @property
    def is_quantized(self) -> bool:
        return self._features.dtype == torch.qint8

    def q_scale(self) -> float:
        if not self.is_quantized:
            raise ValueError(f"q_scale needs qint8 features, got {self._features.dtype}.")
        return self._features.q_scale()

    def dequantize(self) -> "SparseConvTensor":
        return self.replace_feature(self._features.dequantize())

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    @property
    def sparity(self) -> float:
        """The share of cells that are active, under spconv's spelling."""
        return len(self.indices) / self.spatial_size / self.batch_size

    @classmethod
    def from_dense(cls, x: torch.Tensor) -> "SparseConvTensor":
        """The sites of a channels-last (B, *shape, C) array that have a non-zero feature."""
        if (proxy := recorded_call(from_dense, x)) is not None:
            return proxy
        present = (x != 0).any(-1)
        return cls(x[present], present.nonzero().int().contiguous(), x.shape[1:-1], len(x))

    def replace_feature(self, feature: torch.Tensor) -> "SparseConvTensor":
        """Other features around the same indices. If the row count changes, assign those next."""
        TORCH.check_array("feature", feature)
        if feature.ndim != 2:
            warn_of_refusal("replace_feature takes a tensor of shape (N, C).")
        twin = self.shadow_copy()
        twin._features = feature
        return twin

    def shadow_copy(self) -> "SparseConvTensor":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), spatial_shape=[int(size) for size in self.spatial_shape])
        return twin

    def select_by_index(self, valid_indices: torch.Tensor) -> "SparseConvTensor":
        twin = self.replace_feature(self._features[valid_indices])
        twin.indices, twin.indice_dict = self.indices[valid_indices], {}
        return twin

    def find_indice_pair(self, key: Hashable) -> IndiceData | None:
        return None if key is None else self.indice_dict.get(key)

    @untraced
    def dense(self, channels_first: bool = True) -> torch.Tensor:
        """The contiguous (B, C, *spatial_shape) array, or (B, *spatial_shape, C)."""
        sites, native = self._native()
        grid = to_dense(native)
        grid = grid.reshape(*grid.shape[:2], *sites.shape)
        return (grid if channels_first else grid.movedim(1, -1)).contiguous()

    def minus(self) -> "SparseConvTensor":
        return self.replace_feature(-self._features)

    def __add__(self, other: Any) -> "SparseConvTensor":
        return self.replace_feature(self._features + _features_of(other))

    __radd__ = __add__

    def __iadd__(self, other: Any) -> "SparseConvTensor":
        self._features += _features_of(other)
        return self

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self._features.shape}]"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_likely": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_likely" not in state:  # spconv pickled it, and its pairs mean nothing here.
            self._likely, self.indice_dict = None, {}

    def _native(self) -> tuple[Sites, SparseTensor]:
        """The sites as the indices are now, and the native tensor on them."""
        sites = find(self.indices, *self._checked_grid(), self._likely)
        self._likely = sites
        return sites, sites.tensor(self._features)

    def _moved(self, features: torch.Tensor, sites: Sites) -> "SparseConvTensor":
        """A layer's output, on other sites."""
        twin = self.replace_feature(features)
        twin.indices, twin.spatial_shape = sites.new_indices(features), list(sites.shape)
        twin._likely = sites
        return twin

    def _checked_grid(self) -> tuple[tuple[int, ...], int]:
        features, indices = self._features, self.indices
        shape = tuple(int(size) for size in self.spatial_shape)
        TORCH.check_array("features", features)
        TORCH.check_array("indices", indices)
        TORCH.check_same_device("features", features, "indices", indices)
        if not TORCH.is_integer(indices):
            raise TypeError(f"indices must hold integers, got {indices.dtype}. Use indices.int().")
        if not 1 <= len(shape) <= MAX_AXES:
            raise ValueError(f"spatial_shape must have one to four axes, got {shape}.")
        if features.ndim != 2 or indices.ndim != 2 or indices.shape[1] != 1 + len(shape):
            raise ValueError(
                f"With spatial_shape {shape}, features must be (N, C) and indices "
                f"(N, {1 + len(shape)}); got {tuple(features.shape)} and {tuple(indices.shape)}."
            )
        if isinstance(self.batch_size, torch.SymInt):  # Under export, it depends on the indices.
            return shape, cast(int, self.batch_size)
        batch_size = checked_int("batch_size", self.batch_size, 0)
        check_batch_size(batch_size)
        return shape, batch_size


def _recorded_count(batch_size: Any) -> Any:
    """Models read it from their indices, so an exporter may not know its value."""
    if isinstance(batch_size, torch.Tensor) and is_traced():
        batch_size = batch_size.item()
    if isinstance(batch_size, torch.SymInt):
        assume(batch_size > 0)
    return batch_size


def from_dense(x: torch.Tensor) -> SparseConvTensor:
    """The class method, under a name that a graph's code can call."""
    return SparseConvTensor.from_dense(x)


def check_tensor(x: Any, ndim: int | None = None) -> None:
    if not isinstance(x, SparseConvTensor):
        raise TypeError(f"The input must be a SparseConvTensor, got {type_name(x)}.")
    if ndim not in (None, len(x.spatial_shape)):
        raise ValueError(f"This layer is {ndim}D, but spatial_shape is {x.spatial_shape}.")


def _features_of(operand: Any) -> Any:
    if isinstance(operand, SparseConvTensor):
        return operand.features
    if not isinstance(operand, torch.Tensor):
        warn_of_refusal(f"the other operand must be a tensor, got {type_name(operand)}.")
    return operand
