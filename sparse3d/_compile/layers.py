"""Layers that change the sites or read a whole sample, as a tracer records them.

Each follows its eager form in the shared layer. One that returns None has to run between graphs.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from sparse3d_shared._core.checks import Sizes
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.site_rules import Flooring, SiteRule
from sparse3d_shared._geometry.sites import Link
from sparse3d_shared._ops.convolution import (
    Convolution,
    check_axes,
    checked_link,
    names_a_link,
    uncached_rule_of,
)
from sparse3d_shared._ops.sets import checked_mask
from sparse3d_shared._tensors.coordinates import Coordinates, check_coords
from sparse3d_shared._tensors.sparse import Self, SparseBase

from .._arrays.framework import TORCH
from .._private import assert_in_graph, assume
from . import site_operators as operators
from .operators import kept_for_backward, snapshot
from .origins import (
    Ancestor,
    Origin,
    given_sites,
    link_of,
    made_in_graph,
    may_hide_link,
    origin_of,
    rescaled,
)


class Step(NamedTuple):
    """Where a layer reads and writes. With `refines`, the kernel reads the outputs."""

    inputs: Coordinates
    outputs: Coordinates
    geometry: KernelGeometry
    refines: bool

    def multiply(self, feats: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        return operators.product_between(feats, weight, bias, *self._where(), self.refines)

    def pool(self, feats: torch.Tensor, op: str) -> torch.Tensor:
        return operators.pool_between(feats, op, *self._where())

    def _where(self) -> tuple[Any, ...]:
        sides = (self.outputs, self.inputs) if self.refines else (self.inputs, self.outputs)
        arrays = [kept_for_backward(side.traced_coords) for side in sides]
        return *arrays, *operators.window_of(self.geometry)


def sites_after(coords: torch.Tensor, rule: SiteRule, extent: Sizes | None) -> tuple[Any, Any]:
    """The coords that `rule` makes, and their extent."""
    name = "spreading" if rule.refines else "flooring" if isinstance(rule, Flooring) else "covering"
    after = None if extent is None else rule.extent(extent)
    window = operators.window_of(rule.geometry)
    return operators.output_sites(
        coords, name, *window, list(extent or ()), list(after or ())
    ), after


def plan(
    x: SparseBase, conv: Convolution, kernel: Sizes, indice_key: Hashable, onto: Any = None
) -> tuple[Step, Any] | None:
    """`plan_convolution`'s step, and the scale after it."""
    check_axes(x, conv)
    inputs, scale, rule = x._coordinates, x._scale_factors, uncached_rule_of(conv, kernel)
    link: Any = None
    if conv.kind == "inverse" and not (conv.keeps_sites and indice_key is None):
        link = link_of(inputs)
        is_named = link is not None and names_a_link(inputs.origin, indice_key)
        if conv.keeps_sites and not is_named:
            if _may_hide_any_link(inputs):
                return None
            link = None
        elif link is None and may_hide_link(inputs):
            return None
        elif link is not None or onto is None:
            link = checked_link(link, conv, rule.geometry, indice_key)
    undoes, rule = conv.kind == "inverse", rule if link is None else link.rule
    if isinstance(onto, SparseBase):
        TORCH.check_same_device("onto", onto.feats, "x", x.feats)
        check_axes(onto, conv)
        outputs, scale = _copied(onto._coordinates), onto._scale_factors
    elif onto is None and link is None and conv.keeps_sites:
        outputs = inputs
    else:
        outputs, scale = _outputs(x, rule, indice_key, link, onto), rescaled(scale, rule, undoes)
    return Step(inputs, outputs, rule.geometry, rule.refines != undoes), scale


def _outputs(
    x: SparseBase, rule: SiteRule, indice_key: Hashable, undone: Any, onto: Any
) -> Coordinates:
    inputs = x._coordinates
    if onto is not None:
        check_coords(TORCH, onto, "onto", inputs.axes)
        TORCH.check_same_device("onto", onto, "x", x.feats)
        coords = operators.restore(snapshot(onto), inputs.axes)
        return made_in_graph(coords, None, Origin(origin_of(inputs).root))
    if undone is not None:
        return undone.parent.restored()
    parent: Any = Ancestor(inputs)
    coords, extent = sites_after(parent.snapshot, rule, inputs.extent)
    return made_in_graph(coords, extent, Origin(parent.origin.root, Link(parent, rule, indice_key)))


def _copied(coordinates: Coordinates) -> Coordinates:
    """The same sites with an array of their own, as every layer's output has."""
    return Ancestor(coordinates).restored()


def _may_hide_any_link(coordinates: Coordinates) -> bool:
    origin = coordinates.origin
    return may_hide_link(coordinates if origin is None else origin.root.coordinates)


def moved(x: Self, feats: torch.Tensor, coordinates: Coordinates, scale: Any) -> Self:
    result = x._with_feats(feats)
    result._coordinates, result._scale_factors = coordinates, scale
    return result


def prune(x: Self, mask: Any) -> Self:
    if isinstance(mask, SparseBase):
        _check_same_sites(x, mask)
    inputs = x._coordinates
    kept = checked_mask(x, "mask", mask, 1).reshape(-1).nonzero()[:, 0]
    assume(kept.shape[0] <= x.feats.shape[0])
    coords = inputs.traced_coords.index_select(0, kept).int()
    outputs = made_in_graph(coords, inputs.extent, Origin(origin_of(inputs).root))
    return moved(x, x.feats.index_select(0, kept), outputs, x._scale_factors)


def merged(x: Self, other: SparseBase) -> Self | None:
    """`x`, with the link and extent of `other` where it has none. Their sites must be equal."""
    ours, theirs = x._coordinates, other._coordinates
    keeper: SparseBase = x
    if link_of(ours) is None and given_sites(ours) is not given_sites(theirs):
        if may_hide_link(ours):
            return None
        if link_of(theirs) is not None or may_hide_link(theirs):
            keeper = other
    _check_same_sites(x, other)
    extent = theirs.extent if ours.extent is None else ours.extent
    if keeper is x and (extent is None or ours.extent is not None):
        return x
    outputs = _copied(keeper._coordinates)
    outputs.extent = extent
    return moved(x, x.feats, outputs, keeper._scale_factors)


def _check_same_sites(x: SparseBase, other: SparseBase) -> None:
    ours, theirs = x._coordinates, other._coordinates
    if ours is not theirs:
        # The operator raises. The assertion keeps a compiler from dropping it as unused.
        assert_in_graph(
            operators.same_sites(ours.traced_coords, theirs.traced_coords), "same sites"
        )
        assume(x.feats.shape[0] == other.feats.shape[0])


def check_sites(coords: torch.Tensor, extent: Sizes, count: int | None) -> None:
    assert_in_graph(operators.valid_sites(coords, list(extent), count), "valid sites")


def batch_size(coordinates: Coordinates) -> int:
    return origin_of(coordinates).root.batch_size()


def pool_samples(feats: torch.Tensor, op: str, coords: torch.Tensor, count: int) -> torch.Tensor:
    return operators.pool_samples(feats, op, kept_for_backward(coords), coords.shape[1] - 1, count)


def group_normalised(x: SparseBase, groups: int, eps: float) -> torch.Tensor:
    """The features, normalised for each sample and group in float32 at least."""
    feats, coords = TORCH.widened(x.feats), x._coordinates.traced_coords
    values, count = feats.flatten(1).unflatten(1, (groups, -1)), batch_size(x._coordinates)
    sample_of_row = coords[:, 0].long()

    def means(values: torch.Tensor) -> torch.Tensor:
        by_sample = pool_samples(values.mean(2), "mean", coords, count)
        return by_sample.index_select(0, sample_of_row)[:, :, None]

    centred = values - means(values)
    normalised = centred * torch.rsqrt(means(centred * centred) + eps)
    return normalised.flatten(1).unflatten(1, feats.shape[1:])


def dense(feats: torch.Tensor, coords: torch.Tensor, count: int, extent: Sizes) -> torch.Tensor:
    """The channels-last grid of `count` samples."""
    check_sites(coords, extent, count)
    cells, volume = coords[:, 0].long(), count
    for axis, size in enumerate(extent):
        cells, volume = cells * size + coords[:, axis + 1], volume * size
    grid = feats.new_zeros((volume, *feats.shape[1:])).index_put((cells,), feats)
    return grid.view(count, *extent, *feats.shape[1:])
