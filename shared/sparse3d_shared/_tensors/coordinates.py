"""The coordinates that a user sees and may edit, kept in step with a site set."""

from typing import Any

from .._core.checks import MAX_AXES, Sizes, check_row_count
from .._core.framework import Array, Framework
from .._core.plan_ops import HOST
from .._core.tracing import untraced
from .._geometry.keys import check_int32_range
from .._geometry.sites import SiteSet


class Coordinates:
    """Shared by every tensor with the same `coords` array, so an edit reaches them all at once."""

    is_recorded = False  # Made under a tracer, so it holds that run's values and no later one's.
    origin: Any = None  # How a compiled graph made them, until they have a site set.

    def __init__(
        self,
        framework: Framework,
        coords: Array | None,
        batch_size: int | None = None,
        extent: Sizes | None = None,
        min_batch_size: int = 0,
    ) -> None:
        self._framework = framework
        self._coords = coords
        self._narrowed = False
        self._sites: SiteSet | None = None
        self._version: int | None = None
        self.batch_size = batch_size  # As declared; see SiteSet.
        self.extent = extent
        self.min_batch_size = min_batch_size
        self.traced_coords: Array = None  # What stands for the sites in a compiled graph.
        if coords is not None:
            self.axes = int(coords.shape[-1]) - 1
            framework.notice(self, coords)
            if framework.is_recording():
                self.is_recorded = True

    @classmethod
    def on(cls, framework: Framework, sites: SiteSet) -> "Coordinates":
        """Those of known sites. The `coords` array is made when somebody asks for it."""
        coordinates = cls(framework, None, sites.batch_size, sites.extent)
        coordinates._sites, coordinates.axes = sites, sites.axes
        framework.notice(coordinates, None)
        return coordinates

    @property
    def has_sites(self) -> bool:
        return self._sites is not None

    def moved(self, like: Array) -> "Coordinates":
        """A copy with an array of its own, on the device of `like`."""
        moved = Coordinates.on(self._framework, self.sites().moved(self._framework.plan_ops(like)))
        moved.batch_size, moved.min_batch_size = self.batch_size, self.min_batch_size
        return moved

    def declaring(self, batch_size: int | None, like: Array) -> "Coordinates":
        """These with a batch size, or none. The site set is kept if B stays the same."""
        if self.origin is None and (batch_size, 0) == (self.batch_size, self.min_batch_size):
            return self
        coordinates = Coordinates(self._framework, self.coords(like), batch_size, self.extent)
        sites = self.sites()
        if sites.batch_size == (sites.bounds()[1][0] + 1 if batch_size is None else batch_size):
            coordinates._sites = sites
        return coordinates

    def coords(self, like: Array) -> Array:
        coords: Array = self._coords
        # In MLX, `coords += offsets` can change the dtype in place.
        is_ready = self._narrowed and coords.dtype == self._framework.xp.int32
        return coords if is_ready or self._needs_nothing_in_trace() else self._make_coords(like)

    def _needs_nothing_in_trace(self) -> bool:
        framework, coords = self._framework, self._coords
        is_narrow = coords is not None and coords.dtype == framework.xp.int32
        return is_narrow and (framework.is_tracing() or framework.is_recording())

    @untraced
    def _make_coords(self, like: Array) -> Array:
        framework = self._framework
        if self._coords is None:
            sites = self.sites()
            coords = framework.watchable(framework.from_plan(sites.ops.copy(sites.coords), like))
            self._version, self._narrowed = framework.version(coords), True
            self._coords = coords
            framework.notice(self, coords)
        else:
            check_coords(framework, self._coords, axes=self.axes)
            self._coords = framework.watchable(int32_coords(framework, self._coords))
            self._version, self._narrowed = None, True
            framework.notice(self, self._coords)
        return self._coords

    def showing(self, coords: Array, batch_size: int | None, min_batch_size: int) -> "Coordinates":
        """Those of an assigned array. The site set is kept if the values are the same."""
        if coords is self._coords:
            return self
        framework = self._framework
        coordinates = Coordinates(framework, coords, batch_size, self.extent, min_batch_size)
        if self._sites is not None and self._sites.ops == framework.plan_ops(coords):
            # With no version recorded, its first use compares the contents.
            coordinates._sites = self._sites
        elif self.origin is not None:
            coordinates.origin = self.origin
        return coordinates

    @untraced
    def sites(self) -> SiteSet:
        return self.current_sites()

    def current_sites(self) -> SiteSet:
        """`sites`, for a caller that is untraced already."""
        if self.origin is not None:
            self._sites, self.origin = self.origin.settle(self), None
        if self._sites is None or (self._coords is not None and self._was_edited(self._sites)):
            framework, coords = self._framework, self.coords(self._coords)
            check_coords(framework, coords, axes=self.axes)  # An edit in place can reshape it.
            ops = framework.plan_ops(coords)
            private = ops.copy(framework.to_plan(coords))
            self._version = framework.version(coords)
            self._sites = SiteSet(
                ops, private, self.batch_size, self.extent, None, self.min_batch_size
            )
        return self._sites

    def _was_edited(self, sites: SiteSet) -> bool:
        coords = self.coords(self._coords)
        version = self._framework.version(coords)
        if version is not None and version == self._version:
            return False
        if not sites.ops.equal(sites.coords, self._framework.to_plan(coords)):
            return True
        self._version = version
        return False


def check_coords(
    framework: Framework, coords: Any, name: str = "coords", axes: int | None = None
) -> None:
    """`axes` is that of the tensor which the coordinates must suit, if there is one."""
    framework.check_array(name, coords)
    if not framework.is_integer(coords):
        raise TypeError(
            f"{name} must hold integers, got {coords.dtype}. Use voxelize for real positions."
        )
    if axes is not None and (coords.ndim != 2 or coords.shape[1] != 1 + axes):
        raise ValueError(
            f"{name} must have shape (N, {1 + axes}) to suit a {axes}D tensor, got "
            f"{tuple(coords.shape)}. The first column is the sample. For another number of axes, "
            "build a new tensor."
        )
    if coords.ndim != 2 or not 1 < coords.shape[1] <= 1 + MAX_AXES:
        raise ValueError(
            f"{name} must have shape (N, 1 + D) for 1 to {MAX_AXES} axes, got "
            f"{tuple(coords.shape)}. In 3D its columns are (batch, x, y, z); for one sample, put a "
            "column of zeros first."
        )
    check_row_count(name, coords.shape[0])


def int32_coords(
    framework: Framework,
    coords: Array,
    name: str = "coords",
    remedy: str = "Subtract a common origin.",
) -> Array:
    """Integer coordinates as int32, or an error if they do not fit."""
    if coords.dtype == framework.xp.int32:
        return coords
    if coords.shape[0] and coords.itemsize >= 4:
        ops, values = framework.plan_ops(coords), framework.to_plan(coords)
        if "uint" in str(coords.dtype):  # Devices have few operations on unsigned integers.
            ops, values = HOST, HOST.adopt(values)
        check_int32_range(name, *ops.column_bounds(values), remedy)
    return framework.astype(coords, framework.xp.int32)
