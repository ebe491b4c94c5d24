"""The coordinate manager, whose contents decide which sites a layer outputs."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sparse3d_shared._core.checks import Sizes, checked_int
from sparse3d_shared._core.plan_ops import PlanArray
from sparse3d_shared._geometry.row_maps import RowMap

from ..._arrays.framework import TORCH
from ..._compile.tracing import untraced
from .kernels import KernelGenerator, Window, sizes_of, tap_order, window_of
from .keys import CoordinateMapKey
from .maps import from_cells, interpolation_rows, neighbours, row_pairs, weighted_pairs
from .options import MinkowskiAlgorithm, RegionType
from .shelves import Shelf
from .site_lists import Numbering, Place, PointList, SiteList, floored

Key = CoordinateMapKey


class CoordinateManager:
    """The site lists of tensors that may be combined. Arguments after `D` change no result."""

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: Any = None,
        allocator_type: Any = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
    ) -> None:
        self.D = checked_int("D", D)
        self.minkowski_algorithm = minkowski_algorithm or MinkowskiAlgorithm.DEFAULT
        self._sites: Shelf[SiteList] = Shelf()
        self._fields: Shelf[PointList] = Shelf()
        self._device: torch.device | None = None
        self._origin: Key | None = None

    def __repr__(self) -> str:
        lists = "".join(f"\n  {key}: {self.size(key)} rows" for key in self._sites)
        return f"CoordinateManager(D={self.D}){lists}"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"sparse3d does not provide MinkowskiEngine.CoordinateManager.{name}.")

    @property
    def _manager(self) -> "CoordinateManager":
        """In MinkowskiEngine, the compiled manager inside this one, which models reach into."""
        return self

    def insert_and_map(
        self, coordinates: torch.Tensor, tensor_stride: Any = 1, string_id: str = ""
    ) -> tuple[Key, tuple[torch.Tensor, torch.Tensor]]:
        """A new list's key, with each site's first row and each row's site."""
        return self._with_maps(*self._insert(coordinates, tensor_stride, string_id))

    def field_to_sparse_insert_and_map(
        self, field_map_key: Key, sparse_tensor_stride: Any, sparse_tensor_string_id: str = ""
    ) -> tuple[Key, tuple[torch.Tensor, torch.Tensor]]:
        """The same for the cells that hold a field's points."""
        settings = sparse_tensor_stride, sparse_tensor_string_id
        return self._with_maps(*self._insert_points(self._fields[field_map_key], *settings))

    @untraced
    def insert_field(
        self, coordinates: torch.Tensor, tensor_stride: Any = 1, string_id: str = ""
    ) -> Key:
        self._admit(coordinates)
        stride = sizes_of("tensor_stride", tensor_stride, self.D, 0)
        return self._fields.add(PointList(coordinates, stride), string_id)

    def stride(self, coordinate_map_key: Key, stride: Any, string_id: str = "") -> Key:
        return self._strided(coordinate_map_key, sizes_of("stride", stride, self.D), string_id)

    def origin(self) -> Key:
        """The list of global pooling: (b, 0, ...) for each batch index here, ascending."""
        if self._origin is None:
            lists = [shelf[key] for shelf in (self._sites, self._fields) for key in shelf]
            if not lists:
                raise ValueError("This coordinate manager holds no coordinates yet.")
            batches = {b for each in lists for b in _batch_indices(each)}
            coords = np.zeros((len(batches), 1 + self.D), np.int32)
            coords[:, 0] = sorted(batches)
            origin = SiteList.of(lists[0].place, lists[0].ops.adopt(coords), (0,) * self.D)
            self._origin = self._sites.add(origin, "")
        return self._origin

    origin_field = origin

    def number_of_unique_batch_indices(self) -> int:
        return self.size(self.origin())

    def size(self, coordinate_map_key: Key) -> int:
        return len(self._sites[coordinate_map_key])

    def get_coordinate_map_keys(self, tensor_stride: Any) -> list[Key]:
        """The keys of the site lists at this stride, sorted by name."""
        return self._sites.keys_at(sizes_of("tensor_stride", tensor_stride, self.D, 0))

    def get_coordinates(self, coords_key_or_tensor_strides: Any) -> torch.Tensor:
        return self._list_at(self._sites, coords_key_or_tensor_strides).coordinates()

    def get_coordinate_field(self, coords_key_or_tensor_strides: Any) -> torch.Tensor:
        return self._list_at(self._fields, coords_key_or_tensor_strides).coordinates()

    def origin_map(self, key: Key) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The batch indices here, and the ascending rows of each from 0 to the largest."""
        return self._rows_by_sample(self._sites[key])

    def origin_field_map(self, key: Key) -> tuple[torch.Tensor, list[torch.Tensor]]:
        return self._rows_by_sample(self._fields[key])

    def stride_map(self, in_key: Key, stride_key: Key) -> tuple[torch.Tensor, torch.Tensor]:
        """Ascending rows of the first list, and the row of the second whose cell holds each."""
        fine = self._sites[in_key]
        fine_rows, coarse_rows = row_pairs(fine, from_cells(fine, self._sites[stride_key]))
        return fine_rows, coarse_rows

    def kernel_map(
        self,
        in_key: Any,
        out_key: Any,
        stride: Any = 1,
        kernel_size: Any = 3,
        dilation: Any = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: torch.Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, torch.Tensor]:
        """For each tap that has pairs, their input rows above their output rows."""
        inputs, outputs = self._list_at(self._sites, in_key), self._list_at(self._sites, out_key)
        settings = kernel_size, stride, dilation, is_transpose, region_type, region_offset
        window = window_of(KernelGenerator(*settings, dimension=self.D))
        if is_pool and window.is_whole_cell:
            fine, coarse = (outputs, inputs) if is_transpose else (inputs, outputs)
            by_tap = {0: row_pairs(fine, from_cells(fine, coarse)).int()}
        else:
            like = torch.empty(0, device=self._device)
            table = neighbours(inputs, outputs, window, is_transpose, like).table
            readers, taps, read = (inputs.place.tensor(each).int() for each in table.pairs())
            pairs = torch.stack([read, readers])[:, taps.argsort(stable=True)]
            parts = pairs.split(taps.bincount(minlength=table.taps).tolist(), 1)
            by_tap = dict(zip(tap_order(window) or range(table.taps), parts, strict=True))
        return {
            tap: pairs.flip(0) if is_transpose else pairs.contiguous()
            for tap, pairs in sorted(by_tap.items())
            if pairs.numel()
        }

    get_kernel_map = kernel_map

    def union_map(self, in_keys: Sequence[Key], out_key: Key) -> list[torch.Tensor]:
        """Set `out_key` to the union, and give each list's rows above their rows there."""
        key, places = self._union(in_keys)
        out_key._become(key)
        return [torch.stack([torch.arange(len(rows)).to(rows), rows]) for rows in places]

    def interpolation_map_weight(self, key: Key, samples: torch.Tensor) -> list[torch.Tensor]:
        """The site, the sample and the weight of each corner that counts."""
        sites = self._sites[key]
        return weighted_pairs(sites, interpolation_rows(sites, samples), samples.dtype)

    def field_to_sparse_map(
        self, field_map_key: Key, sparse_map_key: Key
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For the points that lie in a cell of the list: that cell's row, and the point's."""
        sites = self._sites[sparse_map_key]
        points, rows = row_pairs(sites, from_cells(self._fields[field_map_key], sites)).int()
        return rows, points

    def _admit(self, coordinates: torch.Tensor) -> Place:
        TORCH.check_array("coordinates", coordinates)
        if coordinates.ndim != 2 or coordinates.shape[1] != 1 + self.D:
            raise ValueError(
                f"coordinates must have shape (N, {1 + self.D}), a batch index and {self.D} axes; "
                f"got {tuple(coordinates.shape)}."
            )
        self._device = self._device or coordinates.device
        self._check_device(coordinates)
        return Place(coordinates.device, self.D)

    def _check_device(self, tensor: torch.Tensor) -> None:
        if tensor.device != self._device:
            raise ValueError(
                f"This coordinate manager is on {self._device}, but the tensor is on "
                f"{tensor.device}. Build a SparseTensor there from the coordinates."
            )

    def _insert(
        self, coordinates: torch.Tensor, tensor_stride: Any, name: str = ""
    ) -> tuple[Key, Numbering | None]:
        place = self._admit(coordinates)
        stride = sizes_of("tensor_stride", tensor_stride, self.D, 0)
        return self._insert_cells(place, place.cells(coordinates), stride, name)

    def _insert_cells(
        self, place: Place, cells: PlanArray, stride: Sizes, name: str = ""
    ) -> tuple[Key, Numbering | None]:
        sites, numbering = SiteList.merging(place, cells, stride)
        # The unnamed list of stride 0 is global pooling's.
        return self._sites.add(sites, name, is_fresh=not name and not any(stride)), numbering

    def _insert_points(
        self, points: PointList, tensor_stride: Any, name: str = ""
    ) -> tuple[Key, Numbering | None]:
        stride = sizes_of("tensor_stride", tensor_stride, self.D)
        cells = floored(points.place, points.cells(), stride)
        return self._insert_cells(points.place, cells, stride, name)

    def _with_maps(
        self, key: Key, numbering: Numbering | None
    ) -> tuple[Key, tuple[torch.Tensor, torch.Tensor]]:
        sites = self._sites[key]
        firsts, inverse = numbering or (sites.ops.arange(len(sites)), sites.ops.arange(len(sites)))
        return key, (sites.place.tensor(firsts), sites.place.tensor(inverse))

    def _list_at(self, shelf: Shelf[Any], key_or_stride: Any) -> Any:
        if isinstance(key_or_stride, Key):
            return shelf[key_or_stride]
        stride = sizes_of("tensor_stride", key_or_stride, self.D, 0)
        return shelf[next(iter(shelf.keys_at(stride)), Key(stride, ""))]

    def _strided(self, key: Key, steps: Sizes, name: str = "") -> Key:
        if max(steps) == 1 and not name:
            return key
        sites, name = self._sites[key], name or key.get_key()[1]
        stride = tuple(map(operator.mul, sites.stride, steps))
        return self._sites.find(stride, name) or self._sites.add(sites.coarsened(stride), name)

    def _output_key(self, key: Key, window: Window, transposed: bool, expands: bool) -> Key:
        """Where a convolution or pooling lands when it is given no target."""
        if not (transposed or expands):
            return self._strided(key, window.stride)
        sites = self._sites[key]
        if not transposed:
            stride = tuple(map(operator.mul, sites.stride, window.stride))
            reached = sites.spread(window, sites.stride)
            cells = reached.cells()[reached.aligned_rows(stride)]
            return self._sites.add(SiteList.of(sites.place, cells, stride), "")
        if any(map(operator.mod, sites.stride, window.stride)):
            raise ValueError(
                f"A transposed layer's stride {window.stride} must divide its input's tensor "
                f"stride, {sites.stride}. Give the input a larger tensor_stride."
            )
        stride = tuple(map(operator.floordiv, sites.stride, window.stride))
        known = None if expands else self._sites.find(stride, "")
        return known or self._sites.add(sites.spread(window, stride), "")

    def _union(self, keys: Sequence[Key]) -> tuple[Key, list[torch.Tensor]]:
        """The union's key, and where each list's rows lie in it."""
        lists = [self._sites[key] for key in keys]
        place, ops = lists[0].place, lists[0].ops
        stride = tuple(map(min, zip(*(each.stride for each in lists), strict=True)))
        cells = ops.xp.concatenate([each.cells() for each in lists])
        union, numbering = SiteList.merging(place, cells, stride)
        rows = place.tensor(ops.arange(len(cells)) if numbering is None else numbering[1])
        key = self._sites.add(union, "merge", is_fresh=True)
        return key, list(rows.split([len(each) for each in lists]))

    def _from_origin(self, rows: SiteList | PointList) -> tuple[Key, RowMap]:
        """Global pooling's key, and the map that gives each of these rows its sample's."""
        samples = from_cells(rows, self._sites[self.origin()])
        if not samples.is_picking:  # A later list has brought new batch indices.
            self._origin = None
            samples = from_cells(rows, self._sites[self.origin()])
        return self.origin(), samples

    def _rows_by_sample(
        self, rows: SiteList | PointList
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        origin = self._sites[self._from_origin(rows)[0]]
        samples, ops = rows.sites.samples, rows.ops
        order = ops.arange(len(rows)) if samples.order is None else ops.copy(samples.order)
        lengths = samples.lengths + [0] * (origin.sites.batch_size - len(samples))
        return origin.coordinates()[:, 0].long(), TORCH.split(rows.place.tensor(order), lengths)


def _batch_indices(rows: SiteList | PointList) -> list[int]:
    return [batch for batch, length in enumerate(rows.sites.samples.lengths) if length]
