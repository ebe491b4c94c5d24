"""Convolution's description, argument checks and plans, for both frameworks."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from .._core.checks import (
    Sizes,
    check_choice,
    check_same_axes,
    checked_int,
    checked_sizes,
    dtype_mismatch,
)
from .._core.framework import Array, Framework
from .._core.listening import listener, report_kernel
from .._geometry.kernel_geometry import KernelGeometry, tap_count
from .._geometry.neighbours import NeighbourMap, Search
from .._geometry.site_rules import Covering, Flooring, SiteRule, Spreading
from .._geometry.sites import Link, SiteSet
from .._tensors.coordinates import Coordinates, check_coords
from .._tensors.sparse import Self, SparseBase
from .._tensors.storage import Scale

Kind = Literal["forward", "inverse", "transposed"]

SITE_RULES: dict[str, type[SiteRule]] = {"covering": Covering, "minkowski": Flooring}

KERNEL_SHAPES = ("box", "cross")

_REMEMBERED = 1024
_PLAIN_TYPES = frozenset({int, str, type(None)})


class Convolution(NamedTuple):
    """A convolution or pooling window, checked by `describe`. The weight gives a box's size."""

    kind: Kind
    stride: Sizes
    dilation: Sizes
    padding: Sizes | None  # None for the kind's default.
    site_rule: str
    groups: int
    keeps_sites: bool  # Unless it is read onto others, or undoes a layer by name.
    cross: Sizes | None  # The size of a cross-shaped kernel.
    output_padding: Sizes | None  # None for zeros.


def describe(
    framework: Framework,
    kind: Kind,
    stride: Any = 1,
    dilation: Any = 1,
    padding: Any = None,
    site_rule: str = "covering",
    groups: int = 1,
    *,
    axes: int = 3,
    kernel_shape: str = "box",
    kernel_size: Any = None,
    output_padding: Any = 0,
) -> Convolution:
    """Check a layer's settings. Cheap when repeated, since users may assign them at any time.

    Only a cross has a `kernel_size` here.
    """
    given = stride, dilation, padding, site_rule, groups, kernel_shape, kernel_size, output_padding
    if framework.is_tracing():
        return _checked(kind, axes, *given)
    settings: list[Any] = list(given)
    for number, setting in enumerate(settings):
        if type(setting) is list:
            settings[number] = setting = tuple(setting)
        for item in setting if type(setting) is tuple else (setting,):
            # Others may be mutable, or equal a valid key without being valid, as 1.0 and True do.
            if type(item) not in _PLAIN_TYPES:
                return _checked(kind, axes, *given)
    return _remembered(kind, axes, *settings)


def kernel_settings(
    tensor_class: type[SparseBase], x: Any, kernel_shape: str, kernel_size: Any
) -> dict[str, Any]:
    """`describe`'s keywords for a function that takes its number of axes from `x`."""
    tensor_class._check_instance("x", x)
    return {"axes": x._coordinates.axes, "kernel_shape": kernel_shape, "kernel_size": kernel_size}


def _checked(
    kind: Kind,
    axes: int,
    stride: Any,
    dilation: Any,
    padding: Any,
    site_rule: str,
    groups: int,
    kernel_shape: str,
    kernel_size: Any,
    output_padding: Any,
) -> Convolution:
    check_choice("site_rule", site_rule, tuple(SITE_RULES))
    stride = checked_sizes("stride", stride, axes)
    dilation = checked_sizes("dilation", dilation, axes)
    if padding is not None:
        padding = checked_sizes("padding", padding, axes, minimum=0)
    keeps_sites = (
        kind != "transposed" and max(stride) == 1 and (padding is None or site_rule == "minkowski")
    )
    groups = checked_int("groups", groups)
    cross = _checked_cross(kernel_shape, kernel_size, axes)
    added = _checked_output_padding(output_padding, stride, dilation)
    return Convolution(
        kind, stride, dilation, padding, site_rule, groups, keeps_sites, cross, added
    )


def _checked_cross(kernel_shape: str, kernel_size: Any, axes: int) -> Sizes | None:
    check_choice("kernel_shape", kernel_shape, KERNEL_SHAPES)
    if (kernel_shape == "cross") == (kernel_size is None):
        raise ValueError(
            "kernel_size goes with kernel_shape='cross', and only with it, since the weight gives "
            f"the size of a box; got {kernel_size!r} and {kernel_shape!r}."
        )
    return None if kernel_size is None else checked_sizes("kernel_size", kernel_size, axes)


def _checked_output_padding(output_padding: Any, stride: Sizes, dilation: Sizes) -> Sizes | None:
    added = checked_sizes("output_padding", output_padding, len(stride), minimum=0)
    for axis, more in enumerate(added):
        if more >= max(stride[axis], dilation[axis]):
            raise ValueError(
                f"output_padding must be smaller than the stride {stride} or the dilation "
                f"{dilation} on each axis, got {added}."
            )
    return added if max(added) else None


_remembered = functools.lru_cache(_REMEMBERED)(_checked)


def uncached_rule_of(conv: Convolution, kernel: tuple[int, ...]) -> SiteRule:
    """The site rule, and in it the geometry, of `conv`. A box has the size `kernel`."""
    kernel, is_cross = conv.cross or kernel, conv.cross is not None
    if conv.padding is None and conv.site_rule == "minkowski":
        geometry = KernelGeometry.minkowski(kernel, conv.stride, conv.dilation, is_cross)
    elif conv.keeps_sites and conv.padding is None:
        geometry = KernelGeometry.submanifold(kernel, conv.dilation, is_cross)
    else:
        geometry = KernelGeometry.strided(
            kernel, conv.stride, conv.padding, conv.dilation, is_cross
        )
    if conv.kind == "transposed":
        return Spreading(geometry, conv.output_padding)
    return SITE_RULES[conv.site_rule](geometry)


rule_of = functools.lru_cache(_REMEMBERED)(uncached_rule_of)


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
    conv: Convolution,
    kernel: tuple[int, ...],
    search: Search,
    indice_key: Hashable = None,
    onto: Any = None,
) -> ConvPlan:
    if x._coordinates.axes != len(conv.stride):
        raise _other_axes(x, conv)
    if onto is not None:
        rule = rule_of(conv, kernel)
        if conv.kind == "inverse":
            return _plan_inverse_onto(x, conv, rule, indice_key, onto, search)
        return _plan_onto(x, rule, onto, search)
    sites, is_inverse = x._current_sites(), conv.kind == "inverse"
    if conv.keeps_sites and not (is_inverse and names_a_link(sites, indice_key)):
        # The commonest call by far. Sets with other extents share this cache, but not the checks.
        key = conv, kernel, sites.extent
        plan = sites.cache.get(key)
        if plan is None:
            neighbours = sites.submanifold_map(rule_of(conv, kernel).geometry, search)
            plan = sites.cache[key] = ConvPlan(neighbours.reversed() if is_inverse else neighbours)
        if listener.get() is not None:
            report_kernel(x, sites, rule_of(conv, kernel), undoes=is_inverse)
        return plan
    rule = rule_of(conv, kernel)
    if is_inverse:
        link = checked_link(sites.link, conv, rule.geometry, indice_key)
        neighbours = link.parent.child_map(link.rule, sites, search).reversed()
        report_kernel(x, link.parent, link.rule, undoes=True)
        return ConvPlan(neighbours, link.parent, scale_before(x, link.rule))
    child = sites.child(rule, indice_key)
    report_kernel(x, child, rule)
    return ConvPlan(sites.child_map(rule, child, search), child, scale_after(x, rule))


def scale_after(x: SparseBase, rule: SiteRule) -> Scale:
    return _scaled(tuple(map(Fraction.as_integer_ratio, x._scale)), rule, 1)


def scale_before(x: SparseBase, rule: SiteRule) -> Scale:
    return _scaled(tuple(map(Fraction.as_integer_ratio, x._scale)), rule, -1)


# Arithmetic on fractions, and even hashing them, would cost more than a small layer's kernel.
@functools.lru_cache(_REMEMBERED)
def _scaled(ratios: tuple[tuple[int, int], ...], rule: SiteRule, power: int) -> Scale:
    factors = zip(ratios, rule.scaling, strict=True)
    return tuple(Fraction(*ratio) * factor**power for ratio, factor in factors)


def _plan_inverse_onto(
    x: SparseBase,
    conv: Convolution,
    own: SiteRule,
    indice_key: Hashable,
    onto: Any,
    search: Search,
) -> ConvPlan:
    """The adjoint of the layer that `x` is linked to, or else of one with this layer's settings."""
    sites, undone = x._sites, own
    if sites.link is not None and (not conv.keeps_sites or names_a_link(sites, indice_key)):
        undone = checked_link(sites.link, conv, own.geometry, indice_key).rule
    elif max(conv.stride) > 1 and getattr(onto, "_scale", None) == scale_after(x, own):
        raise ValueError(
            "Without a link an inverse convolution leads to finer sites, but onto is coarser than "
            f"x. Use SparseConv{sites.axes}d with onto= instead."
        )
    adjoint = Covering if undone.refines else Spreading
    return _plan_onto(x, adjoint(undone.geometry), onto, search)


def _plan_onto(x: SparseBase, rule: SiteRule, onto: Any, search: Search) -> ConvPlan:
    framework = x._framework
    if isinstance(onto, SparseBase):
        framework.check_array("The feats of onto", onto.feats)
        framework.check_same_device("onto", onto.feats, "x", x.feats)
        check_same_axes("A layer read onto other sites", [x._sites.axes, onto._sites.axes])
        targets, scale = onto._sites, onto._scale
    else:
        check_coords(framework, onto, "onto", x._coordinates.axes)
        framework.check_same_device("onto", onto, "x", x.feats)
        targets, scale = Coordinates(framework, onto, len(x)).sites(), scale_after(x, rule)
    if targets.batch_size != len(x):
        raise ValueError(
            f"onto must have the batch size of x, {len(x)}; got {targets.batch_size}. "
            "Pass shape=(B,) when building a tensor whose last samples are empty."
        )
    report_kernel(x, targets, rule, is_onto=True)
    return ConvPlan(x._sites.map_onto(targets, rule.geometry, rule.refines, search), targets, scale)


def names_a_link(sites: SiteSet, indice_key: Hashable) -> bool:
    link = None if indice_key is None else sites.link
    while link is not None and link.indice_key != indice_key:
        link = link.parent.link
    return link is not None


def checked_link(
    link: Link | None, conv: Convolution, own: KernelGeometry, indice_key: Hashable
) -> Link:
    if link is None:
        raise ValueError(
            "An inverse convolution undoes the latest layer that changed the sites, but x has no "
            "link to one: pruning, unions, sorting, selecting samples, joining batches, changing "
            "coords and clear_spatial_cache drop it. Name the finer sites with onto=, as in "
            "layer(x, onto=skip), and give this layer the strided one's padding= and site_rule= "
            "if they were not the defaults."
        )
    if indice_key is not None and indice_key != link.indice_key:
        raise ValueError(
            f"indice_key is {indice_key!r}, but the latest layer that changed the sites has "
            f"{link.indice_key!r}. Undo layers in reverse order, or leave indice_key out."
        )
    geometry = link.rule.geometry
    expected = (geometry.kernel, geometry.stride, geometry.dilation)
    settings = (own.kernel, own.stride, own.dilation)
    if settings != expected:
        raise ValueError(
            f"An inverse convolution must repeat the (kernel_size, stride, dilation) of the layer "
            f"that it undoes, {expected}; got {settings}."
        )
    if own.is_cross != geometry.is_cross:
        raise ValueError(
            "An inverse convolution must repeat the kernel_shape of the layer that it undoes, "
            f"{KERNEL_SHAPES[geometry.is_cross]!r}; got {KERNEL_SHAPES[own.is_cross]!r}."
        )
    if conv.padding not in (None, geometry.padding):
        raise ValueError(
            "An inverse convolution must repeat the padding of the layer that it undoes, "
            f"{geometry.padding}, or leave it out; got {conv.padding}."
        )
    return link


def check_axes(x: SparseBase, conv: Convolution) -> None:
    if x._coordinates.axes != len(conv.stride):
        raise _other_axes(x, conv)


def _other_axes(x: SparseBase, conv: Convolution) -> ValueError:
    axes, wanted = x._coordinates.axes, len(conv.stride)
    hint = ", or put a batch column first if coords lacks one" if axes == wanted - 1 else ""
    return ValueError(
        f"This layer is {wanted}D and needs coords of shape (N, {1 + wanted}), but x is {axes}D, "
        f"with (N, {1 + axes}). Use a layer whose name ends in {axes}d or a U-Net with "
        f"axes={axes}{hint}."
    )


def grouped_weight(
    x: SparseBase, feats: Array, weight: Array, bias: Array | None, conv: Convolution
) -> Array:
    """Check the operands, and view `weight` as a backend's (G, C_out / G, K, C_in / G)."""
    framework, groups, inverse = x._framework, conv.groups, conv.kind != "forward"
    axes, cross = len(conv.stride), conv.cross
    if x._coordinates.axes != axes:
        raise _other_axes(x, conv)
    if not framework.is_floating(feats) or feats.itemsize < 2:
        raise TypeError(
            f"feats must be float16, bfloat16, float32 or float64, got {feats.dtype}. Cast x."
        )
    device = getattr(feats, "device", None)  # MLX's arrays have none.
    parameters = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    for name, parameter in parameters.items():
        is_array = isinstance(parameter, framework.array_type)
        if not is_array or getattr(parameter, "device", None) != device:
            framework.check_array(name, parameter)
            framework.check_same_device(name, parameter, "feats", feats)
        if parameter.dtype != feats.dtype:
            raise dtype_mismatch(name, parameter, feats)
    shape = tuple(weight.shape)
    fits = len(shape) == 2 + axes if cross is None else shape[1:-1] == (tap_count(cross, True),)
    if not fits or 0 in shape or shape[0] % groups:
        taps = (
            ", ".join(("Kx", "Ky", "Kz", "Kt")[:axes]) if cross is None else tap_count(cross, True)
        )
        first, last = ("C_in", "C_out") if inverse else ("C_out", "C_in")
        raise ValueError(
            f"weight must have shape ({first}, {taps}, {last} / groups), with no empty axis "
            f"and {first} a multiple of groups = {groups}; got {shape}."
        )
    grouped = weight.reshape((groups, shape[0] // groups, -1, shape[-1]))
    out_channels, in_channels = shape[0], groups * shape[-1]
    if inverse:
        grouped, out_channels, in_channels = grouped.swapaxes(1, 3), in_channels, out_channels
    if tuple(feats.shape[1:]) != (in_channels,):
        raise ValueError(
            f"feats must have shape (N, {in_channels}) to match the layer's input channels, "
            f"got {tuple(feats.shape)}."
        )
    if bias is not None and tuple(bias.shape) != (out_channels,):
        raise ValueError(f"bias must have shape ({out_channels},), got {tuple(bias.shape)}.")
    return grouped
