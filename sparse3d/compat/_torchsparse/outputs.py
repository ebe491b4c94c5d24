"""The sites that torchsparse's strided and generative layers make."""

from dataclasses import dataclass

from sparse3d_shared._core.cache import Cache
from sparse3d_shared._core.checks import INT32_MAX, Sizes
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.merges import Merge
from sparse3d_shared._geometry.site_rules import Covering, Flooring, SiteRule, Spreading
from sparse3d_shared._geometry.sites import SiteSet

from .settings import CURRENT
from .sizes import centre_of


@dataclass(frozen=True)
class _Bounded(Covering):
    """The outputs whose window holds an input, from `lows` to `highs`."""

    lows: Sizes
    highs: Sizes

    def _span(self, axis: int, low: int, high: int) -> tuple[int, int]:
        low, high = super()._span(axis, low, high)
        return max(low, self.lows[axis]), min(high, self.highs[axis])


def _made_by(rule: SiteRule, sites: SiteSet) -> SiteSet:
    """With no link: `kmaps` is the way back."""
    return sites.derived(Cache(index=rule.output_index(sites.index, None)), None)


def _is_tiling(kernel: Sizes, stride: Sizes) -> bool:
    return all(s in (1, k) for k, s in zip(kernel, stride, strict=True))


def _floored(sites: SiteSet, stride: Sizes) -> SiteSet:
    return _made_by(Flooring(KernelGeometry.strided(stride, stride, 0)), sites)


def _truncated(sites: SiteSet, stride: Sizes) -> SiteSet:
    ops, coords = sites.ops, sites.ops.copy(sites.coords)
    for column, step in enumerate(stride, start=1):
        cells = coords[:, column]
        coords[:, column] = ops.xp.where(cells < 0, cells + (step - 1), cells) // step
    return Merge(ops, coords, sites.batch_size).sites


def coarse_sites_14(sites: SiteSet, kernel: Sizes, stride: Sizes, is_20: bool) -> SiteSet:
    if _is_tiling(kernel, stride):
        return _truncated(sites, stride) if is_20 else _floored(sites, stride)
    # Both add offsets to the inputs: an even kernel's own in 1.4, and those from 0 in 2.0.
    reach = [k - 1 if is_20 and k % 2 == 0 else k // 2 for k in kernel]
    geometry = KernelGeometry.strided(kernel, stride, reach)
    lows = tuple(-(-low // s) for low, s in zip(sites.bounds()[0][1:], stride, strict=True))
    return _made_by(_Bounded(geometry, lows, (INT32_MAX,) * 3), sites)


def coarse_sites(
    sites: SiteSet, window: KernelGeometry, new_range: Sizes | None, modes: tuple[str, str]
) -> SiteSet:
    kmap_mode, downsample_mode = modes
    floors = downsample_mode == "minkowski" or _is_tiling(window.kernel, window.stride)
    if kmap_mode == "hashmap" and floors:
        return _floored(sites, window.stride)
    least, greatest = (bounds[1:] for bounds in sites.bounds())
    axes = zip(greatest, window.axes(), strict=True)
    highs = tuple((high + 2 * p - k + 1) // s for high, (k, s, p, _) in axes)
    if new_range is not None:
        highs = tuple(size - 1 for size in new_range[1:])
    lows: Sizes = (0, 0, 0)
    if CURRENT.allow_negative_coordinates:
        axes = zip(least, window.axes(), strict=True)
        lows = tuple(int((low - 2 * p + k - 1) / s) for low, (k, s, p, _) in axes)
    return _made_by(_Bounded(window, lows, highs), sites)


def range_after(spatial_range: Sizes | None, window: KernelGeometry) -> Sizes | None:
    if spatial_range is None:
        return None
    if len(spatial_range) != 4:
        raise ValueError(f"spatial_range must be (B, X, Y, Z), got {spatial_range}.")
    return (spatial_range[0], *window.output_extent(tuple(map(int, spatial_range[1:]))))


def scaled_sites(sites: SiteSet, stride: Sizes) -> SiteSet:
    """The same rows, with their coordinates multiplied by the stride."""
    ops, coords = sites.ops, sites.ops.copy(sites.coords)
    for column, step in enumerate(stride, start=1):
        coords[:, column] *= step
    return SiteSet(ops, coords, sites.batch_size)


def generated_sites(sites: SiteSet, kernel: Sizes, stride: Sizes, new_range: Sizes) -> SiteSet:
    """Every cell in the window of an input, moved to the nearest that is in range."""
    rule = Spreading(KernelGeometry.strided(kernel, stride, centre_of(kernel)))
    ops, coords = sites.ops, rule.output_index(sites.index, None).coords
    for column in range(1, 4):
        coords[:, column] = ops.xp.clip(coords[:, column], 0, new_range[column] - 1)
    return Merge(ops, coords, sites.batch_size).sites
