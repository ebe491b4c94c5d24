"""Convolution's argument checks and site rules, for both frameworks."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from .._core.checks import check_choice, checked_int, checked_triple, dtype_mismatch
from .._core.framework import Array
from .._geometry.kernel_geometry import UNIT, KernelGeometry
from .._geometry.neighbours import NeighbourMap, Search
from .._geometry.site_rules import Covering, Flooring, SiteRule, Spreading
from .._geometry.sites import Link, SiteSet
from .._tensors.coordinates import Coordinates, check_coords
from .._tensors.sparse import Self, SparseBase
from .._tensors.storage import Scale

SITE_RULES: dict[str, type[SiteRule]] = {"covering": Covering, "minkowski": Flooring}


@dataclass(frozen=True, eq=False)
class ConvPlan:
    """A layer's map, and the sites and scale of its output if they are not the input's."""

    neighbours: NeighbourMap
    sites: SiteSet | None = None
    scale: Scale | None = None

    def output(self, x: Self, feats: Array) -> Self:
        return x._with_feats(feats) if self.sites is None else x._on(feats, self.sites, self.scale)


def plan_convolution(
    x: SparseBase,
    kernel_size: Any,
    stride: Any,
    dilation: Any,
    padding: Any,
    indice_key: Hashable,
    search: Search,
    site_rule: str = "covering",
    onto: Any = None,
) -> ConvPlan:
    geometry = layer_geometry(kernel_size, stride, dilation, padding, site_rule)
    rule = SITE_RULES[site_rule](geometry)
    if onto is not None:
        return _plan_onto(x, rule, onto, search)
    if geometry.stride == UNIT and (padding is None or site_rule == "minkowski"):
        return ConvPlan(x._sites.submanifold_map(geometry, search))
    return _plan_child(x, rule, indice_key, search)


def plan_transposed(
    x: SparseBase,
    kernel_size: Any,
    stride: Any,
    dilation: Any,
    padding: Any,
    indice_key: Hashable,
    search: Search,
    onto: Any = None,
) -> ConvPlan:
    rule = Spreading(KernelGeometry.strided(kernel_size, stride, padding, dilation))
    if onto is not None:
        return _plan_onto(x, rule, onto, search)
    return _plan_child(x, rule, indice_key, search)


def plan_inverse(
    x: SparseBase,
    kernel_size: Any,
    stride: Any,
    dilation: Any,
    indice_key: Hashable,
    search: Search,
    site_rule: str = "covering",
) -> ConvPlan:
    sites, geometry = x._sites, layer_geometry(kernel_size, stride, dilation, None, site_rule)
    if geometry.stride == UNIT and not _names_a_link(sites, indice_key):
        return ConvPlan(sites.submanifold_map(geometry, search).reversed())
    link = _checked_link(
        sites.link, (geometry.kernel, geometry.stride, geometry.dilation), indice_key
    )
    neighbours = link.parent.child_map(link.rule, sites, search).reversed()
    return ConvPlan(neighbours, link.parent, scale_before(x, link.rule))


def scale_after(x: SparseBase, rule: SiteRule) -> Scale:
    return tuple(old * factor for old, factor in zip(x._scale, rule.scaling, strict=True))


def scale_before(x: SparseBase, rule: SiteRule) -> Scale:
    return tuple(old / factor for old, factor in zip(x._scale, rule.scaling, strict=True))


def layer_geometry(
    kernel_size: Any, stride: Any, dilation: Any, padding: Any, site_rule: str
) -> KernelGeometry:
    check_choice("site_rule", site_rule, tuple(SITE_RULES))
    if padding is None and site_rule == "minkowski":
        return KernelGeometry.minkowski(kernel_size, stride, dilation)
    if padding is None and checked_triple("stride", stride) == UNIT:
        return KernelGeometry.submanifold(kernel_size, dilation)
    return KernelGeometry.strided(kernel_size, stride, padding, dilation)


def _plan_child(x: SparseBase, rule: SiteRule, indice_key: Hashable, search: Search) -> ConvPlan:
    sites = x._sites
    child = sites.child(rule, indice_key)
    return ConvPlan(sites.child_map(rule, child, search), child, scale_after(x, rule))


def _plan_onto(x: SparseBase, rule: SiteRule, onto: Any, search: Search) -> ConvPlan:
    framework = x._framework
    if isinstance(onto, SparseBase):
        framework.check_array("The feats of onto", onto.feats)
        framework.check_same_device("onto", onto.feats, "x", x.feats)
        targets, scale = onto._sites, onto._scale
    else:
        check_coords(framework, onto, "onto")
        framework.check_same_device("onto", onto, "x", x.feats)
        targets, scale = Coordinates(framework, onto, len(x)).sites(), scale_after(x, rule)
    if targets.batch_size != len(x):
        raise ValueError(
            f"onto must have the batch size of x, {len(x)}; got {targets.batch_size}. "
            "Pass shape=(B,) when building a tensor whose last samples are empty."
        )
    return ConvPlan(x._sites.map_onto(targets, rule.geometry, rule.refines, search), targets, scale)


def _names_a_link(sites: SiteSet, indice_key: Hashable) -> bool:
    link = None if indice_key is None else sites.link
    while link is not None and link.indice_key != indice_key:
        link = link.parent.link
    return link is not None


def _checked_link(link: Link | None, settings: tuple[Any, ...], indice_key: Hashable) -> Link:
    if link is None:
        raise ValueError(
            "An inverse convolution undoes the latest layer that changed the sites, but x has no "
            "link to one. Apply a strided layer first; selecting samples, joining batches, "
            "changing coords and clear_spatial_cache drop the link."
        )
    if indice_key is not None and indice_key != link.indice_key:
        raise ValueError(
            f"indice_key is {indice_key!r}, but the latest layer that changed the sites has "
            f"{link.indice_key!r}. Undo layers in reverse order, or leave indice_key out."
        )
    geometry = link.rule.geometry
    expected = (geometry.kernel, geometry.stride, geometry.dilation)
    if settings != expected:
        raise ValueError(
            f"An inverse convolution must repeat the (kernel_size, stride, dilation) of the layer "
            f"that it undoes, {expected}; got {settings}."
        )
    return link


def grouped_weight(
    x: SparseBase, feats: Array, weight: Array, bias: Array | None, groups: int, inverse: bool
) -> Array:
    """Check the operands, and view `weight` as a backend's (G, C_out / G, K, C_in / G)."""
    framework = x._framework
    if not framework.is_floating(feats) or feats.itemsize < 2:
        raise TypeError(
            f"feats must be float16, bfloat16, float32 or float64, got {feats.dtype}. Cast x."
        )
    parameters = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    for name, parameter in parameters.items():
        framework.check_array(name, parameter)
        framework.check_same_device(name, parameter, "feats", feats)
        if parameter.dtype != feats.dtype:
            raise dtype_mismatch(name, parameter, feats)
    groups = checked_int("groups", groups)
    if weight.ndim != 5 or 0 in weight.shape or weight.shape[0] % groups:
        first, last = ("C_in", "C_out") if inverse else ("C_out", "C_in")
        raise ValueError(
            f"weight must have shape ({first}, Kx, Ky, Kz, {last} / groups), with no empty axis "
            f"and {first} a multiple of groups = {groups}; got {tuple(weight.shape)}."
        )
    grouped = weight.reshape((groups, weight.shape[0] // groups, -1, weight.shape[4]))
    if inverse:
        grouped = grouped.swapaxes(1, 3)
    out_channels, in_channels = groups * grouped.shape[1], groups * grouped.shape[3]
    if tuple(feats.shape[1:]) != (in_channels,):
        raise ValueError(
            f"feats must have shape (N, {in_channels}) to match the layer's input channels, "
            f"got {tuple(feats.shape)}."
        )
    if bias is not None and tuple(bias.shape) != (out_channels,):
        raise ValueError(f"bias must have shape ({out_channels},), got {tuple(bias.shape)}.")
    return grouped
