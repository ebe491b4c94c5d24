"""Features on integer sites: the logic behind both frameworks' classes."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeVar

from .._core.checks import (
    MAX_AXES,
    Size,
    check_batch_size,
    check_same_axes,
    checked_int,
    checked_sizes,
    per_axis,
)
from .._core.framework import A, Array
from .._core.listening import report_unbounded
from .._core.tracing import untraced
from .._geometry.samples import Samples, sample_of_rows
from .._geometry.sites import SiteSet, largest_extent
from .coordinates import Coordinates, check_coords, int32_coords
from .dense import box_coords, from_grid, to_grid
from .mismatch import different_sites
from .sample_math import split_samples
from .storage import (
    Scale,
    check_format,
    format_of,
    load_scale,
    load_sites,
    store_scale,
    store_sites,
)
from .varlen import VarLenBase

Self = TypeVar("Self", bound="SparseBase[Any]")

_UNIT_SCALES = tuple((Fraction(1),) * axes for axes in range(MAX_AXES + 1))


class SparseBase(VarLenBase[A]):
    _assigned_scale: tuple[Any, ...] = ()

    def __init__(
        self,
        feats: Any = None,
        coords: A | None = None,
        shape: Sequence[int] | None = None,
        *,
        spatial_shape: Any = None,
        scale: Any = None,
        spatial_cache: Mapping[Any, Any] | None = None,
        data: Mapping[str, A] | None = None,
        _structure: Any = None,
    ) -> None:
        if _structure is not None:  # From `dataclasses.replace`, in PyTorch's distributed wrappers.
            self.__dict__.update(_structure.around(feats).__dict__)
            return
        if isinstance(feats, Mapping) and data is None:
            feats, data = None, feats
        if data is not None:
            if feats is not None or coords is not None:
                raise TypeError("Give either feats and coords, or a dict of both; got both forms.")
            feats, coords = _unpack(data)
        self._check_pair(feats, coords)
        if spatial_shape is not None:
            axes = int(coords.shape[1]) - 1  # type: ignore[union-attr]
            spatial_shape = checked_sizes("spatial_shape", spatial_shape, axes, 0, 2**31)
        self._feats = feats
        self._coordinates = Coordinates(self._framework, coords, _batch_size(shape), spatial_shape)
        self._scale = scale
        if spatial_cache:
            self.get_spatial_cache().update(spatial_cache)

    @classmethod
    @untraced
    def from_tensor_list(  # type: ignore[override]
        cls: type[Self], feats_list: Sequence[A], coords_list: Sequence[A], *, axes: int = 3
    ) -> Self:
        """A batch with one sample for each pair of (n, *C) features and (n, axes) coords.

        The coords may start with a batch column, which is overwritten in the result.
        """
        framework, axes = cls._framework, checked_int("axes", axes, 1, MAX_AXES)
        feats = cls._join_feats("feats_list", feats_list, 0)
        for coords in coords_list:
            framework.check_array("Each item of coords_list", coords)
        lengths, shapes = [f.shape[0] for f in feats_list], [tuple(c.shape) for c in coords_list]
        if len(shapes) != len(lengths) or any(
            shape not in ((n, axes), (n, 1 + axes))
            for shape, n in zip(shapes, lengths, strict=True)
        ):
            raise ValueError(
                f"coords_list needs an (n, {axes}) or (n, {1 + axes}) array for each n rows in "
                f"feats_list; got shapes {shapes} for {lengths} rows. Pass axes= if the sites "
                f"are not {axes}D."
            )
        cells = cls._join_feats("coords_list", [coords[:, -axes:] for coords in coords_list], 0)
        return cls(feats, cls._batched_coords(cells, lengths), (len(lengths),))

    @untraced
    def to_tensor_list(self) -> tuple[list[A], list[A]]:
        """Each sample's features, and each sample's (n, 1 + D) coordinates."""
        return super().to_tensor_list(), split_samples(self._framework, self.coords, self._samples)

    @classmethod
    @untraced
    def from_dense(cls: type[Self], dense: A, mask: A | None = None, *, axes: int = 3) -> Self:
        """The sites of a (B, *C, *grid) array where a (B, *grid) mask is true.

        The grid is the last `axes` axes. Without a mask, the sites are those with a non-zero
        feature. The result declares the array's extent.
        """
        axes = checked_int("axes", axes, 1, MAX_AXES)
        feats, coords = from_grid(cls._framework, dense, mask, axes)
        return cls(feats, coords, (dense.shape[0],), spatial_shape=tuple(dense.shape[-axes:]))

    @untraced
    def to_dense(self, shape: Size | None = None) -> A:
        """The (B, *C, *grid) array, with zeros off the sites. Differentiable.

        Args:
            shape: The grid, as one size or one for each axis, or the whole shape of the result.
                It must hold every site. Default: `spatial_shape`.
        """
        report_unbounded("makes a whole sample dense")
        return to_grid(self._framework, self._feats, self._sites, shape)

    @property
    def coords(self) -> A:
        """The (N, 1 + D) int32 rows, (batch, x, y, z) in 3D. May be assigned, or edited."""
        return self._coordinates.coords(self._feats)

    @coords.setter
    def coords(self, coords: A) -> None:
        coordinates = self._coordinates
        check_coords(self._framework, coords, axes=coordinates.axes)
        self._coordinates = coordinates.showing(
            coords, coordinates.batch_size, coordinates.min_batch_size
        )

    @property
    def data(self) -> dict[str, A]:
        """`feats` and `coords` as a dict. Assigning it, or one of its items, changes the tensor."""
        return _Data(self)

    @data.setter
    def data(self, data: Mapping[str, A]) -> None:
        feats, coords = _unpack(data)
        self._check_pair(feats, coords, self._coordinates.axes)
        self._feats, self.coords = feats, coords

    @property
    @untraced
    def spatial_shape(self) -> tuple[int, ...]:
        """The declared extent, else the largest coordinate + 1."""
        return self._sites.spatial_shape

    @property
    def scale(self) -> Scale:
        """A voxel's size along each axis, as a `Fraction` of the finest. Strides multiply it."""
        return self._assigned_scale[0] if self._assigned_scale else self._scale

    @scale.setter
    def scale(self, value: Any) -> None:
        # Programs for the first release could keep an attribute of their own under this name.
        warnings.warn(
            "An assigned scale only hides the tensor's own, which layers go on using. Pass scale= "
            "to the constructor to set that, or give your attribute another name.",
            stacklevel=2,
        )
        self._assigned_scale = (value,)

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.shape

    @_shape.setter
    def _shape(self, shape: Sequence[int] | None) -> None:
        self._coordinates = self._coordinates.declaring(_batch_size(shape), self._feats)

    @property
    def _scale(self) -> Scale:
        factors: Any = self._scale_factors  # A compiled graph leaves its arithmetic for later.
        return factors if type(factors) is tuple else factors.settled()

    @_scale.setter
    def _scale(self, scale: Any) -> None:
        axes = self._coordinates.axes
        self._scale_factors = _UNIT_SCALES[axes] if scale is None else checked_scale(scale, axes)

    def replace(self: Self, feats: A, coords: A | None = None) -> Self:
        """New features on the same sites, sharing their caches, or on other coordinates.

        Other coordinates keep the scale, a declared extent and trailing empty samples.
        """
        if coords is None:
            result = super().replace(feats)
            self._framework.check_same_device("feats", feats, "coords", self._feats)
            return result
        self._check_pair(feats, coords, self._coordinates.axes)
        result = self._with_feats(feats)
        result._coordinates = self._coordinates.showing(coords, None, len(self))
        return result

    def register_spatial_cache(self, key: Any, value: Any) -> None:
        """Keep `value` for every tensor on these sites at this scale."""
        self.get_spatial_cache()[key] = value

    @untraced
    def get_spatial_cache(self, key: Any = None) -> Any:
        """The value kept under `key`, or None. With no key, the dict of all entries."""
        entries = self._coordinates.sites().user_entries.setdefault(self._scale, {})
        return entries if key is None else entries.get(key)

    @property
    def _spatial_cache(self) -> dict[Any, Any]:
        return self.get_spatial_cache()

    @untraced
    def clear_spatial_cache(self) -> None:
        """Give this tensor alone a fresh site set: no entries, maps or link to finer sites."""
        sites = self._coordinates.sites()
        fresh = SiteSet(sites.ops, sites.coords, sites.batch_size, sites.extent)
        self._coordinates = Coordinates.on(self._framework, fresh)

    @untraced
    def __len__(self) -> int:
        return self._coordinates.sites().batch_size

    def __repr__(self) -> str:
        try:
            batch_size = str(len(self))
        except (RuntimeError, TypeError, ValueError):  # Coords that are invalid, or being traced.
            batch_size = "?"
        rows, *channels = self._feats.shape
        scale = ", ".join(store_scale(self._scale)) + "," * (len(self._scale) == 1)
        return (
            f"{type(self).__name__}(rows={rows}, channels={tuple(channels)}, "
            f"batch_size={batch_size}, scale=({scale}), dtype={self.dtype}, device={self.device})"
        )

    def __getstate__(self) -> dict[str, Any]:
        sites = store_sites(self._framework, self._sites, self._feats)
        scale = store_scale(self._scale)
        return {"format": format_of(sites), "feats": self._feats, "scale": scale, "sites": sites}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state)
        self._check_feats(state["feats"])
        sites = load_sites(self._framework, state["sites"])
        _check_same_rows(state["feats"].shape[0], len(sites))
        self._feats = state["feats"]
        self._coordinates = Coordinates.on(self._framework, sites)
        self._scale = load_scale(state["scale"])

    @property
    @untraced
    def _sites(self) -> SiteSet:
        """The site set, known to match `feats`: either may have been assigned on its own."""
        return self._current_sites()

    def _current_sites(self) -> SiteSet:
        """`_sites`, for a caller that is untraced already."""
        sites, feats = self._coordinates.current_sites(), self._feats
        _check_same_rows(feats.shape[0], sites.coords.shape[0])
        ops = self._framework.plan_ops(feats)
        if sites.ops is not ops and sites.ops != ops:
            self._coordinates = self._coordinates.moved(feats)
            return self._coordinates.sites()
        return sites

    @property
    def _samples(self) -> Samples:
        return self._sites.samples

    @classmethod
    def _from_sites(cls: type[Self], feats: Array, sites: SiteSet) -> Self:
        tensor = object.__new__(cls)
        tensor._feats, tensor._scale_factors = feats, _UNIT_SCALES[sites.axes]
        tensor._coordinates = Coordinates.on(cls._framework, sites)
        return tensor

    def _on(self: Self, feats: Array, sites: SiteSet, scale: Scale | None = None) -> Self:
        """A tensor of this kind on other sites, at this scale unless one is given."""
        result = self._with_feats(feats)
        result._coordinates = Coordinates.on(self._framework, sites)
        result._scale_factors = scale or self._scale
        return result

    @untraced
    def _captured(self: Self) -> Self:
        return self._on(self._feats, self._sites)

    @untraced
    def _transferred(self: Self, feats: Array) -> Self:
        result = self._with_feats(feats)
        result._coordinates = self._coordinates.moved(feats)
        return result

    def _selection(self: Self, feats: Array, rows: Any, lengths: list[int]) -> Self:
        sites = self._sites
        coords = sites.coords[rows]
        coords[:, 0] = sites.ops.adopt(sample_of_rows(lengths))
        return self._on(feats, SiteSet(sites.ops, coords, len(lengths), sites.extent))

    def _aligned(self: Self, other: VarLenBase) -> Self:
        if not isinstance(other, SparseBase):
            return super()._aligned(other)
        if (
            other._coordinates is self._coordinates
            and other._feats.shape[0] == self._feats.shape[0]
        ):
            return self
        return self._merged_with(other)

    @untraced
    def _merged_with(self: Self, other: "SparseBase") -> Self:
        ours, theirs = self._sites, other._sites
        if not ours.same_sites(theirs):
            raise different_sites(ours, theirs, (self._scale, other._scale))
        merged = ours.merged(theirs)
        scale = self._scale if merged.link is ours.link else other._scale
        entries = other.get_spatial_cache() | self.get_spatial_cache()
        if scale != self._scale or len(entries) > len(self.get_spatial_cache()):
            merged = merged.variant(merged.extent, merged.link)
            merged.user_entries = ours.user_entries | {scale: entries}
        return self if merged is ours else self._on(self._feats, merged, scale)

    @untraced
    def _join_batches(self: Self, inputs: Sequence[Self], feats: Array) -> Self:
        if any(not isinstance(x, SparseBase) for x in inputs):
            raise TypeError("Batches with coords cannot be joined with batches that have none.")
        if any(x._scale != self._scale for x in inputs):
            check_same_axes("Joining batches", [x._coordinates.axes for x in inputs])
            raise ValueError(
                "Joining batches needs equal scales, got "
                f"{[store_scale(x._scale) for x in inputs]}. Resample them to one."
            )
        all_sites = [x._sites for x in inputs]
        ops = all_sites[0].ops
        coords = ops.xp.concatenate([sites.coords for sites in all_sites])
        row = batch_size = 0
        for sites in all_sites:
            sites.bounds()  # A bad batch index would land unnoticed in a neighbour's samples.
            coords[row : row + len(sites), 0] += batch_size
            row, batch_size = row + len(sites), batch_size + sites.batch_size
        check_batch_size(batch_size)
        return self._on(feats, SiteSet(ops, coords, batch_size, largest_extent(all_sites)))

    @classmethod
    @untraced
    def _full(cls: type[Self], aabb: Sequence[int], dim: Sequence[int], value: Array) -> Self:
        """`full`, for a scalar array `value` of the right dtype and device."""
        framework, batch_size = cls._framework, _batch_size(dim) or 0
        coords = box_coords(aabb, batch_size)
        feats = framework.zeros((len(coords), *dim[1:]), value) + value
        return cls(feats, framework.from_plan(coords, feats), (batch_size,))

    @classmethod
    def _batched_coords(cls, cells: Array, lengths: list[int]) -> Array:
        framework = cls._framework
        batch = framework.from_plan(sample_of_rows(lengths).astype("int32")[:, None], cells)
        if framework.is_integer(cells):
            cells = int32_coords(framework, cells)
        return framework.xp.concatenate([batch, cells], axis=1)

    @classmethod
    def _check_pair(cls, feats: Any, coords: Any, axes: int | None = None) -> None:
        cls._check_feats(feats)
        check_coords(cls._framework, coords, axes=axes)
        cls._framework.check_same_device("feats", feats, "coords", coords)
        _check_same_rows(feats.shape[0], coords.shape[0])


class _Data(dict[str, Array]):
    """The value of `x.data`, which writes through to the tensor."""

    def __init__(self, tensor: SparseBase) -> None:
        super().__init__(feats=tensor.feats, coords=tensor.coords)
        self._tensor = tensor

    def __setitem__(self, key: str, value: Array) -> None:
        if key not in self:
            raise KeyError(f"data holds only 'feats' and 'coords', got {key!r}.")
        setattr(self._tensor, key, value)
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Array) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def _unpack(data: Mapping[str, Array]) -> tuple[Array, Array]:
    if not isinstance(data, Mapping) or not {"feats", "coords"} <= data.keys():
        found = list(data) if isinstance(data, Mapping) else type(data).__name__
        raise ValueError(f"data must be a dict with the keys 'feats' and 'coords', got {found}.")
    return data["feats"], data["coords"]


def checked_scale(scale: Any, axes: int) -> Scale:
    factors = per_axis("scale", scale, axes)
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if min(fractions := tuple(map(Fraction, factors))) > 0:
            return fractions
    raise ValueError(f"scale must be one positive, finite number or one per axis, got {scale!r}.")


def _batch_size(shape: Sequence[int] | None) -> int | None:
    if shape is None:
        return None
    if not hasattr(shape, "__len__") or len(shape) == 0:
        raise TypeError(f"shape must be (batch size, *channels), got {shape!r}.")
    batch_size = checked_int("shape[0]", shape[0], 0, 2**63)
    check_batch_size(batch_size)
    return batch_size


def _check_same_rows(feature_rows: int, coordinate_rows: int) -> None:
    if feature_rows != coordinate_rows:
        raise ValueError(
            f"feats has {feature_rows} rows but coords has {coordinate_rows}. "
            "Give one row of features for each site."
        )
