"""`SparseTensor` and `TensorField`, each of which leads to the other."""

import functools
from typing import Any

import torch

from sparse3d_shared._geometry.row_maps import RowMap

from ..._compile.tracing import untraced
from .dense import to_coo, to_dense
from .keys import CoordinateMapKey
from .manager import CoordinateManager
from .maps import first_sources, from_cells, interpolation_rows, merging_rows, reduce
from .options import SparseTensorQuantizationMode as Mode
from .rows import Operator, Tensor, checked
from .site_lists import Numbering, PointList, SiteList

_REDUCTIONS = {Mode.UNWEIGHTED_AVERAGE: "avg", Mode.UNWEIGHTED_SUM: "sum", Mode.MAX_POOL: "max"}


class SparseTensor(Tensor):
    """Features on distinct integer sites (batch, *axes), which count voxels of the finest grid.

    From `coordinates`, rows keep their order and duplicates merge by `quantization_mode`. From a
    key and its manager, the features are attached by position.
    """

    _kind = "SparseTensor"
    quantization_mode = Mode.RANDOM_SUBSAMPLE
    _is_inserted = False
    _numbering: tuple[torch.Tensor, ...] | None = None  # If its coordinates had duplicates.

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: Any = 1,
        coordinate_map_key: Any = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.RANDOM_SUBSAMPLE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        given = features, coordinates, coordinate_map_key, coordinate_manager, quantization_mode
        coordinates = self._begin(*given, minkowski_algorithm, device)
        self.coordinate_map_key: CoordinateMapKey = coordinate_map_key
        if coordinates is not None:
            self._insert(coordinates, tensor_stride)
        if requires_grad is not None:
            self._F.requires_grad_(requires_grad)

    @untraced
    def _insert(self, coordinates: torch.Tensor, tensor_stride: Any) -> None:
        self.coordinate_map_key, numbering = self._manager._insert(coordinates, tensor_stride)
        self._is_inserted = True
        if numbering is not None:
            sites = self._listed()
            self._F = _merged(self._F, sites, numbering, self.quantization_mode)
            self._numbering = tuple(map(sites.place.tensor, numbering))

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        return self.coordinate_map_key

    def _listed(self) -> SiteList:
        return self._manager._sites[self.coordinate_map_key]

    def _with(self, features: torch.Tensor) -> "SparseTensor":
        return attached(features, self.coordinate_map_key, self._manager)

    @functools.cached_property
    def unique_index(self) -> torch.Tensor:
        """Each site's first row in the coordinates that this tensor was built from."""
        return self._numbered(0)

    @functools.cached_property
    def inverse_mapping(self) -> torch.Tensor:
        """The site of each row of those coordinates."""
        return self._numbered(1)

    def _numbered(self, part: int) -> torch.Tensor:
        if not self._is_inserted:
            raise AttributeError(
                "Only a SparseTensor built from coordinates has unique_index and inverse_mapping."
            )
        if self._numbering is None:
            return torch.arange(len(self), device=self.device)
        return self._numbering[part]

    def _combined(self, other: Any, operation: Operator) -> "SparseTensor":
        if isinstance(other, SparseTensor) and other.coordinate_map_key != self.coordinate_map_key:
            return united([self, other], operation)
        return super()._combined(other, operation)

    def dense(
        self, shape: Any = None, min_coordinate: Any = None, contract_stride: bool = True
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The (B, C, *axes) array, the minimum coordinate and the tensor stride."""
        return to_dense(self, shape, min_coordinate, contract_stride)

    def sparse(
        self, min_coords: Any = None, max_coords: Any = None, contract_coords: bool = True
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """PyTorch's (B, *axes, C) sparse tensor, the minimum coordinate and the tensor stride."""
        return to_coo(self, min_coords, max_coords, contract_coords)

    @untraced
    def features_at_coordinates(self, query_coordinates: torch.Tensor) -> torch.Tensor:
        """Linear interpolation at float (batch, *axes) rows. Absent corners count as zero."""
        return reduce("sum", interpolation_rows(self._checked_list(), query_coordinates), self._F)

    def interpolate(self, X: "TensorField") -> "TensorField":
        return checked(X, TensorField)._averaging(self.features_at_coordinates(X.coordinates))

    @untraced
    def slice(self, X: Tensor) -> "TensorField":
        """A field with, for each point of `X`, the row of the cell that holds it."""
        if isinstance(X, TensorField):
            X._manager._check_device(self._F)
            return X._with(reduce("sum", X._from_cells(self._checked_list()), self._F))
        self._is_same_key(X)
        rows = checked(X, SparseTensor).inverse_mapping
        return TensorField(
            self._F[rows],
            self.coordinates[rows],
            coordinate_manager=self._manager,
            quantization_mode=self.quantization_mode,
        )

    def cat_slice(self, X: "TensorField") -> "TensorField":
        return checked(X, TensorField)._with(torch.cat([self.slice(X)._F, X._F], 1))


def attached(
    features: torch.Tensor, key: CoordinateMapKey, manager: CoordinateManager
) -> SparseTensor:
    """A layer's output, without the constructor's checks."""
    x = SparseTensor.__new__(SparseTensor)
    x._F, x.coordinate_map_key, x._manager = features, key, manager
    return x


@untraced
def united(tensors: list[SparseTensor], operation: Operator) -> SparseTensor:
    """The first tensor, padded with zeros to the union, with each later one applied at its rows."""
    first, *others = tensors
    for each in tensors:
        first._check_same_manager(each)
        each._checked_list()
    manager = first._manager
    key, places = manager._union([each.coordinate_map_key for each in tensors])
    feats = torch.nn.functional.pad(first._F, (0, 0, 0, manager.size(key) - len(first)))
    for other, rows in zip(others, places[1:], strict=True):
        combined = operation(feats.index_select(0, rows), other._F)
        feats = feats.to(combined.dtype).index_copy(0, rows, combined)
    return attached(feats, key, manager)


def _merged(feats: torch.Tensor, sites: SiteList, numbering: Numbering, mode: Mode) -> torch.Tensor:
    if mode is Mode.RANDOM_SUBSAMPLE:
        return feats.index_select(0, sites.place.tensor(numbering[0]))
    return reduce(_reduction(mode), merging_rows(sites.ops, numbering[1], len(sites)), feats)


def _reduction(mode: Mode) -> str:
    if mode not in _REDUCTIONS:
        raise ValueError(
            f"Some rows share a site, and quantization_mode {mode.name} does not merge them. "
            "Use RANDOM_SUBSAMPLE, UNWEIGHTED_AVERAGE, UNWEIGHTED_SUM or MAX_POOL."
        )
    return _REDUCTIONS[mode]


class TensorField(Tensor):
    """Features at float points (batch, *axes). `quantization_mode` is how `sparse` merges them."""

    _kind = "TensorField"

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: Any = 1,
        coordinate_field_map_key: Any = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.UNWEIGHTED_AVERAGE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        key = coordinate_field_map_key
        given = features, coordinates, key, coordinate_manager, quantization_mode
        self._C = self._begin(*given, minkowski_algorithm, device)
        if self._C is not None:
            key = self._manager.insert_field(self._C, tensor_stride)
        self.coordinate_field_map_key: CoordinateMapKey = key
        if requires_grad is not None:
            self._F.requires_grad_(requires_grad)

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        return self.coordinate_field_map_key

    def _listed(self) -> PointList:
        return self._manager._fields[self.coordinate_field_map_key]

    def _with(self, features: torch.Tensor) -> "TensorField":
        field = self._averaging(features)
        field.quantization_mode = self.quantization_mode
        return field

    def _averaging(self, features: torch.Tensor) -> "TensorField":
        """Other features on the same points, with the default `quantization_mode`."""
        return TensorField(features, None, 1, self.coordinate_field_map_key, self._manager)

    @untraced
    def sparse(
        self,
        tensor_stride: Any = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: Mode | None = None,
    ) -> SparseTensor:
        """The points merged into cells: new ones in order of first appearance, or a key's."""
        points, manager, key = self._checked_list(), self._manager, coordinate_map_key
        mode = Mode(quantization_mode or self.quantization_mode)
        if key is None:
            key, numbering = manager._insert_points(points, tensor_stride)
            if numbering is None:
                return attached(self._F, key, manager)
            return attached(_merged(self._F, manager._sites[key], numbering, mode), key, manager)
        rows = from_cells(points, manager._sites[key]).transposed()
        if mode is not Mode.RANDOM_SUBSAMPLE:
            return attached(reduce(_reduction(mode), rows, self._F), key, manager)
        return attached(reduce("sum", first_sources(rows), self._F), key, manager)

    @untraced
    def splat(self) -> SparseTensor:
        """Each point's features, shared out linearly among the corners of its cell."""
        points, manager = self._checked_list(), self._manager
        key, _ = manager._insert_cells(points.place, points.corners(), (1,) * manager.D)
        rows = interpolation_rows(manager._sites[key], self.coordinates).transposed()
        return attached(reduce("sum", rows, self._F), key, manager)

    @untraced
    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> torch.Tensor:
        """For each point, the row of that key whose cell holds it."""
        rows = self._from_cells(self._manager._sites[sparse_tensor_map_key])
        return self._listed().place.tensor(rows.sources).long()

    def _from_cells(self, sites: SiteList) -> RowMap:
        rows = from_cells(self._listed(), sites)
        if not rows.is_picking:
            raise ValueError(
                f"{rows.target_count - len(rows.sources)} of the field's points lie in no cell of "
                "the tensor, as after pruning. interpolate(field) reads zeros at such points."
            )
        return rows
