"""Custom operators for layers that change the sites, whose row counts depend on the data.

A window reads `fine` sites from `coarse` ones. Both are coords or snapshots of them, and the map
between them is found when the operator runs.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from sparse3d_shared._backends.map_product import weight_gradient_over
from sparse3d_shared._core.checks import MAX_ROWS, MAX_SAMPLES
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry, tap_count
from sparse3d_shared._geometry.neighbours import NeighbourMap, NeighbourTable
from sparse3d_shared._geometry.row_maps import RowMap
from sparse3d_shared._geometry.site_rules import RULES, SiteRule, Spreading
from sparse3d_shared._geometry.sites import SiteSet, check_batch_indices
from sparse3d_shared._ops.pooling import rows_of_samples
from sparse3d_shared._tensors.mismatch import different_sites

from .._arrays.framework import TORCH
from .._autograd.products import multiply_untracked, own_precision
from .._autograd.row_reduce import pull_back_rows, reduce_rows
from .._backends import backend_for
from .operators import OPTIONS, differentiate_products, refuse_cuda_graph
from .tracing import coords_of, sites_of

_WINDOW = "SymInt[] kernel, SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool is_cross"
_BETWEEN = f"Tensor fine, Tensor coarse, {_WINDOW}"
_SAMPLES = "Tensor coords, int axes, SymInt batch_size"


def operator(name: str, arguments: str) -> Any:
    return torch.library.custom_op(
        f"sparse3d::{name}", **OPTIONS, schema=f"({arguments}) -> Tensor"
    )


def window_of(geometry: KernelGeometry) -> tuple[Any, ...]:
    """A geometry as an operator's arguments."""
    sizes = geometry.kernel, geometry.stride, geometry.padding, geometry.dilation
    return *[list(each) for each in sizes], geometry.is_cross


def geometry_of(window: Sequence[Any]) -> KernelGeometry:
    kernel, stride, padding, dilation, is_cross = window
    return KernelGeometry.strided(kernel, stride, padding, dilation, is_cross)


def rule_named(name: str, window: Sequence[Any]) -> SiteRule:
    return RULES[name](geometry_of(window))


def _sites(coords: torch.Tensor, axes: int, feats: torch.Tensor | None = None) -> SiteSet:
    refuse_cuda_graph(coords)
    sites = sites_of(coords, axes)
    if sites.axes != axes:
        raise ValueError(f"The kernel is {axes}D but coords is {sites.axes}D.")
    if feats is not None and len(feats) != len(sites):
        raise ValueError(f"feats has {len(feats)} rows but coords has {len(sites)}.")
    return sites


def _rows(coords: torch.Tensor, axes: int) -> int:
    return coords.shape[0] if coords.ndim == 2 else coords.shape[0] // (1 + axes)


def unknown_size(most: int) -> Any:
    return torch.library.get_ctx().new_dynamic_size(max=most)


@operator(
    "output_sites",
    f"Tensor coords, str rule, {_WINDOW}, SymInt[] extent, SymInt[] output_extent",
)
def output_sites(coords: torch.Tensor, name: str, *rest: Any) -> torch.Tensor:
    """The sorted coords that a rule makes. Both extents are empty if none is declared."""
    *window, extent, output_extent = rest
    rule, sites = rule_named(name, window), _sites(coords, len(window[0]))
    if sites.extent != (tuple(extent) or None):
        sites = sites.variant(tuple(extent) or None, sites.link)
    if extent and isinstance(rule, Spreading):
        added = tuple(a - b for a, b in zip(output_extent, _reach(rule, extent), strict=True))
        rule = dataclasses.replace(rule, output_padding=added if any(added) else None)
    return coords_of(sites.child(rule), coords)


def _reach(rule: Spreading, extent: Sequence[int]) -> list[int]:
    axes = zip(extent, rule.geometry.axes(), strict=True)
    return [(size - 1) * s - 2 * p + d * (k - 1) + 1 for size, (k, s, p, d) in axes]


@output_sites.register_fake
def _(coords: torch.Tensor, name: str, kernel: list[int], *_: Any) -> torch.Tensor:
    return coords.new_empty((unknown_size(MAX_ROWS), 1 + len(kernel)), dtype=torch.int32)


@operator("restore", "Tensor snapshot, int axes")
def restore(snapshot: torch.Tensor, axes: int) -> torch.Tensor:
    """The coords that a snapshot was taken of, with their maps."""
    return coords_of(_sites(snapshot, axes), snapshot)


restore.register_fake(lambda snapshot, axes: snapshot.new_empty((_rows(snapshot, axes), 1 + axes)))


@operator("same_sites", "Tensor first, Tensor second")
def same_sites(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """True, on the CPU, or an error that shows how two arrays of coords differ."""
    refuse_cuda_graph(first)
    if not torch.equal(first.long(), second.long()):
        ours, theirs = (sites_of(each, each.shape[1] - 1) for each in (first, second))
        raise different_sites(ours, theirs, ((), ()))
    return torch.ones((), dtype=torch.bool, device="cpu")


@operator("valid_sites", "Tensor coords, SymInt[] extent, SymInt? batch_size")
def valid_sites(coords: torch.Tensor, extent: list[int], batch_size: int | None) -> torch.Tensor:
    """True, on the CPU, or an error unless the coords are distinct and lie in this grid."""
    sites = _sites(coords, len(extent))
    check_batch_indices(0, sites.bounds()[1][0], batch_size)
    sites.variant(tuple(extent), None).index  # noqa: B018
    return torch.ones((), dtype=torch.bool, device="cpu")


for _check in (same_sites, valid_sites):
    _check.register_fake(lambda *_: torch.empty((), dtype=torch.bool, device="cpu"))


@operator("samples", "Tensor coords, int axes, SymInt least")
def samples(coords: torch.Tensor, axes: int, least: int) -> torch.Tensor:
    """Zeros: one for each sample up to the last that has a row, and `least` at least."""
    count = _sites(coords, axes).bounds()[1][0] + 1
    return coords.new_zeros(max(count, least), dtype=torch.int32)


samples.register_fake(
    lambda coords, *_: coords.new_empty(unknown_size(MAX_SAMPLES), dtype=torch.int32)
)


def _table(
    where: Sequence[Any], on_fine: torch.Tensor | None, on_coarse: torch.Tensor | None
) -> NeighbourTable:
    """The table that an eager layer between these sites has or would have, if there is one."""
    geometry, search = geometry_of(where[2:]), backend_for(_given(on_fine, on_coarse)).search
    axes = len(geometry.kernel)
    fine, coarse = _sites(where[0], axes, on_fine), _sites(where[1], axes, on_coarse)
    for parent, child, refines in ((fine, coarse, False), (coarse, fine, True)):
        link = child.link
        is_linked = link is not None and link.parent.cache is parent.cache
        if link and is_linked and (link.rule.geometry, link.rule.refines) == (geometry, refines):
            return link.parent.child_map(link.rule, child, search).table
    if fine.cache is coarse.cache and max(geometry.stride) == 1:
        return fine.submanifold_map(geometry, search).table
    return fine.map_onto(coarse, geometry, False, search).table


def _given(first: Any, second: Any) -> torch.Tensor:
    return second if first is None else first


@operator(
    "gather_multiply_between",
    f"Tensor feats, Tensor weight, Tensor? bias, {_BETWEEN}, bool backwards",
)
def product_between(feats: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
    """Convolve from the fine sites to the coarse ones, or with `backwards` the other way."""
    bias, *where, backwards = rest
    table = _table(where, None, feats) if backwards else _table(where, feats, None)
    if weight.shape[2] != table.taps:
        raise ValueError(f"weight has {weight.shape[2]} taps, which is not kernel {where[2]}.")
    neighbours = NeighbourMap(table, backwards)
    return multiply_untracked(feats, weight, bias, neighbours, backend_for(feats)).contiguous()


@product_between.register_fake
def _(feats: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
    _, fine, coarse, kernel, *_, backwards = rest
    rows = _rows(fine if backwards else coarse, len(kernel))
    return feats.new_empty((rows, weight.shape[0] * weight.shape[1]))


@operator("weight_gradient_between", f"Tensor outputs, Tensor inputs, {_BETWEEN}, SymInt groups")
def _weight_gradient(outputs: torch.Tensor, inputs: torch.Tensor, *rest: Any) -> torch.Tensor:
    *where, groups = rest
    operands = outputs, inputs, _table(where, inputs, outputs), groups
    with own_precision(inputs.device):
        return weight_gradient_over(TORCH, backend_for(inputs), *operands).contiguous()


@_weight_gradient.register_fake
def _(outputs: torch.Tensor, inputs: torch.Tensor, *rest: Any) -> torch.Tensor:
    _, _, kernel, *_, is_cross, groups = rest
    return inputs.new_empty(
        (groups, outputs.shape[1] // groups, tap_count(kernel, is_cross), inputs.shape[1] // groups)
    )


differentiate_products(product_between, _weight_gradient, site_arrays=2)


def _define_pooling(name: str, where: str, rows_of: Any, row_count: Any) -> Any:
    """An operator for the "max", "mean" or "sum" over a row map, and one for its gradient."""

    def plan(feats: torch.Tensor, op: str, where: Sequence[Any]) -> tuple[str, RowMap]:
        rows = rows_of(feats, *where)
        return ("sum", rows.averaged()) if op == "mean" else (op, rows)

    @operator(name, f"Tensor feats, str op, {where}")
    def pool(feats: torch.Tensor, op: str, *where: Any) -> torch.Tensor:
        return reduce_rows(*plan(feats, op, where), feats.detach()).contiguous()

    @operator(f"{name}_gradient", f"Tensor grad, Tensor feats, str op, {where}")
    def gradient(grad: torch.Tensor, feats: torch.Tensor, op: str, *where: Any) -> torch.Tensor:
        return pull_back_rows(*plan(feats, op, where), feats.detach(), grad.detach()).contiguous()

    def save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        feats, ctx.op, *where = inputs
        arrays = [each for each in where if isinstance(each, torch.Tensor)]
        ctx.save_for_backward(feats, *arrays)
        ctx.sizes = where[len(arrays) :]

    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        feats, *arrays = ctx.saved_tensors
        settings = ctx.op, *arrays, *ctx.sizes
        return gradient(grad, feats, *settings), *[None] * len(settings)

    pool.register_fake(
        lambda feats, _, *where: feats.new_empty((row_count(*where), *feats.shape[1:]))
    )
    gradient.register_fake(lambda grad, feats, *_: feats.new_empty(feats.shape))
    pool.register_autograd(backward, setup_context=save)
    return pool


def _sample_rows(feats: torch.Tensor, coords: torch.Tensor, axes: int, batch_size: int) -> RowMap:
    sites = _sites(coords, axes, feats)
    if sites.batch_size != batch_size:
        sites = SiteSet(sites.ops, sites.coords, batch_size)
    return rows_of_samples(sites.ops, sites.samples)


pool_between = _define_pooling(
    "pool_between",
    _BETWEEN,
    lambda feats, *where: RowMap.of_table(_table(where, feats, None)),
    lambda fine, coarse, kernel, *_: _rows(coarse, len(kernel)),
)
pool_samples = _define_pooling("pool_samples", _SAMPLES, _sample_rows, lambda *where: where[-1])
