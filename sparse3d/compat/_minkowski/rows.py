"""What a sparse tensor and a field have in common: features attached to a manager's list."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from sparse3d_shared._core.checks import type_name

from ..._arrays.framework import TORCH
from ..._compile.tracing import untraced
from .keys import CoordinateMapKey
from .manager import CoordinateManager
from .maps import check_rows
from .options import SparseTensorQuantizationMode
from .sharing import default_manager

Self = TypeVar("Self", bound="Tensor")
Operator = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Tensor:
    """The base of `SparseTensor` and `TensorField`."""

    _kind = "SparseTensor or TensorField"
    _F: torch.Tensor
    _manager: CoordinateManager
    quantization_mode: SparseTensorQuantizationMode
    # Made on demand, and this tensor's own: models edit them in place.
    _C: torch.Tensor | None = None
    _batch_rows: list[torch.Tensor] | None = None

    def _begin(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None,
        key: CoordinateMapKey | None,
        manager: CoordinateManager | None,
        mode: SparseTensorQuantizationMode,
        algorithm: Any,
        device: Any,
    ) -> torch.Tensor | None:
        """Check and keep a constructor's arguments. Returns any coordinates, on its device."""
        TORCH.check_array("features", features)
        if features.ndim != 2:
            raise ValueError(f"features must have shape (N, C), got {tuple(features.shape)}.")
        if manager is not None and not isinstance(manager, CoordinateManager):
            raise TypeError(
                f"coordinate_manager must be a CoordinateManager, got {type_name(manager)}."
            )
        self._F = features if device is None else features.to(device)
        self.quantization_mode = SparseTensorQuantizationMode(mode)
        if coordinates is None and key is not None and manager is not None:
            self._manager = manager
            return None
        if coordinates is None or key is not None:
            raise ValueError(
                f"A {type(self).__name__} needs either coordinates, or a key together with its "
                "coordinate_manager."
            )
        TORCH.check_array("coordinates", coordinates)
        if coordinates.ndim != 2 or coordinates.shape[1] < 2:
            raise ValueError(
                "coordinates must have shape (N, 1 + D), with the batch index first; got "
                f"{tuple(coordinates.shape)}. utils.batched_coordinates adds that column."
            )
        check_rows(features, len(coordinates))
        self._manager = manager or default_manager(coordinates.shape[1] - 1, algorithm)
        return coordinates.to(self._F.device)

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        raise NotImplementedError

    def _listed(self) -> Any:
        """The manager's list for this tensor."""
        raise NotImplementedError

    def _with(self: Self, features: torch.Tensor) -> Self:
        """Other features on the same rows."""
        raise NotImplementedError

    def _checked_list(self) -> Any:
        """`_listed`, once the features are known to fit it."""
        listed = self._listed()
        check_rows(self._F, len(listed))
        self._manager._check_device(self._F)
        return listed

    @property
    def coordinate_manager(self) -> CoordinateManager:
        return self._manager

    @property
    def tensor_stride(self) -> list[int]:
        return self.coordinate_key.get_tensor_stride()

    @property
    def features(self) -> torch.Tensor:
        return self._F

    @property
    @untraced
    def coordinates(self) -> torch.Tensor:
        if self._C is None:
            self._C = self._listed().coordinates()
        return self._C

    @property
    def dimension(self) -> int:
        return self._manager.D

    F, C, D, _D = features, coordinates, dimension, dimension

    @property
    @untraced
    def decomposition_permutations(self) -> list[torch.Tensor]:
        """The ascending rows of each batch index, up to the manager's largest."""
        if self._batch_rows is None:
            self._batch_rows = self._manager._rows_by_sample(self._listed())[1]
        return self._batch_rows

    _batchwise_row_indices = _sorted_batchwise_row_indices = decomposition_permutations

    @property
    def decomposed_coordinates(self) -> list[torch.Tensor]:
        return [self.coordinates[rows, 1:] for rows in self.decomposition_permutations]

    @property
    def decomposed_features(self) -> list[torch.Tensor]:
        return [self._F[rows] for rows in self.decomposition_permutations]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        return self.decomposed_coordinates, self.decomposed_features

    def coordinates_at(self, batch_index: int) -> torch.Tensor:
        return self.coordinates[self.decomposition_permutations[batch_index], 1:]

    def features_at(self, batch_index: int) -> torch.Tensor:
        return self._F[self.decomposition_permutations[batch_index]]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    @property
    def shape(self) -> torch.Size:
        return self._F.shape

    @property
    def device(self) -> torch.device:
        return self._F.device

    @property
    def dtype(self) -> torch.dtype:
        return self._F.dtype

    @property
    def requires_grad(self) -> bool:
        return self._F.requires_grad

    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        self._F.requires_grad_(requires_grad)
        return self

    def size(self) -> torch.Size:
        return self._F.size()

    def get_device(self) -> int:
        return self._F.get_device()

    def __len__(self) -> int:
        return len(self._F)

    # These three change the tensor itself, as in MinkowskiEngine.

    def detach(self: Self) -> Self:
        self._F = self._F.detach()
        return self

    def double(self: Self) -> Self:
        self._F = self._F.double()
        return self

    def float(self: Self) -> Self:
        self._F = self._F.float()
        return self

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(\n  coordinates={self.coordinates}\n  features={self._F}\n"
            f"  key={self.coordinate_key}\n  spatial dimension={self.dimension})"
        )

    def _check_same_manager(self, other: Any) -> None:
        if not isinstance(other, Tensor) or self._kind != other._kind:
            raise TypeError(f"A {self._kind} cannot be combined with a {type_name(other)}.")
        if other._manager is not self._manager:
            raise ValueError(
                "The tensors must share a coordinate manager. Build the later one with "
                "coordinate_manager=first.coordinate_manager."
            )

    def _is_same_key(self, other: Any) -> None:
        self._check_same_manager(other)
        if self.coordinate_key != other.coordinate_key:
            raise ValueError(
                f"The tensors must have the same coordinate_map_key, got {self.coordinate_key} "
                f"and {other.coordinate_key}. `a + b` and MinkowskiUnion take different ones."
            )

    def _combined(self: Self, other: Any, operation: Operator) -> Self:
        if not isinstance(other, Tensor):
            return self._with(operation(self._F, other))
        self._is_same_key(other)
        return self._with(operation(self._F, other._F))

    def _updated(self: Self, other: Any, operation: Operator) -> Self:
        if isinstance(other, Tensor):
            self._is_same_key(other)
            other = other._F
        self._F = operation(self._F, other)
        return self

    def __add__(self: Self, other: Any) -> Self:
        return self._combined(other, operator.add)

    def __sub__(self: Self, other: Any) -> Self:
        return self._combined(other, operator.sub)

    def __mul__(self: Self, other: Any) -> Self:
        return self._combined(other, operator.mul)

    def __truediv__(self: Self, other: Any) -> Self:
        return self._combined(other, operator.truediv)

    def __iadd__(self: Self, other: Any) -> Self:
        return self._updated(other, operator.iadd)

    def __isub__(self: Self, other: Any) -> Self:
        return self._updated(other, operator.isub)

    def __imul__(self: Self, other: Any) -> Self:
        return self._updated(other, operator.imul)


def checked(x: Any, kind: type[Self]) -> Self:
    """`x`, if it is of the class that a layer takes."""
    if not isinstance(x, kind):
        raise TypeError(f"The input must be a MinkowskiEngine {kind._kind}, got {type_name(x)}.")
    return x
