"""The steps that one call of a model takes, and the grid that each of its tensors lies on."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from .._core.checks import Sizes
from .._core.listening import listener
from .._core.plan_ops import HOST, PlanArray
from .._geometry.site_rules import Downsampling, Flooring, SiteRule, SpaceToChannel
from .._geometry.sites import SiteSet
from .._tensors.sparse import SparseBase
from .keys import find_rows
from .reach import Grid, Kernel, Step, Window
from .runner import Runner, call_model

_UNKNOWN_SITES = "uses sites that no layer made from the input's"


def refusal(subject: str, action: str) -> ValueError:
    return ValueError(
        f"{subject} {action}, so tiles would not give the result of one whole pass. To accept an "
        "approximation, pass halo=, the voxels of context to put around each piece."
    )


class Order(NamedTuple):
    """A way in which rows can be ordered: as the input's or sorted, and then subdivided."""

    is_sorted: bool
    factors: tuple[Sizes, ...] = ()


class Border(NamedTuple):
    """The extent that a layer clipped its output to, and whether that may have cost it sites."""

    extent: Sizes
    is_near: bool


class Recording:
    """Listens to a model's call on `x`. Unless `is_exact`, it refuses nothing."""

    def __init__(self, runner: Runner, x: SparseBase, is_exact: bool, is_first: bool) -> None:
        self.runner, self.is_exact, self._is_first = runner, is_exact, is_first
        self.steps: list[Step] = []
        self.borders: list[Border] = []
        self.saw_half_precision = False
        self.input_grid: Grid = (Fraction(1),) * x._sites.axes
        self._orders: dict[Grid, list[Order]] = {self.input_grid: [Order(is_sorted=False)]}
        self._input_scale = x._scale
        self._known: list[tuple[PlanArray, Grid]] = [(x._sites.coords, self.input_grid)]
        self._refused: ValueError | None = None

    def run(self, x: SparseBase) -> Any:
        token = listener.set(self)
        try:
            result = call_model(self.runner, x, self._is_row_count if self.is_exact else None)
        finally:
            listener.reset(token)
        if self._refused is not None:  # The model caught it.
            raise self._refused
        return result

    def note_kernel(
        self, x: SparseBase, sites: SiteSet, rule: SiteRule, undoes: bool, is_onto: bool
    ) -> None:
        source, refines = self._source(x), rule.refines != undoes
        kernels = []
        for size, stride, padding, dilation in rule.geometry.axes():
            first, last = -padding, dilation * (size - 1) - padding
            if isinstance(rule, Flooring) and not refines:  # Its whole block makes a site exist.
                last = max(last, stride - 1)
            kernels.append(Kernel(first, last, stride, refines))
        readers, power = _spread(source, kernels), -1 if refines else 1
        target = tuple(
            unit and unit * Fraction(reader.stride) ** power
            for unit, reader in zip(source, readers, strict=True)
        )
        if is_onto and self.is_exact and not self._holds(target, HOST.adopt(sites.coords)):
            self.note_unbounded(_UNKNOWN_SITES)
        if undoes and isinstance(rule, (Downsampling, SpaceToChannel)):
            factor = (rule.geometry.stride,)
            children = [Order(each[0], each[1] + factor) for each in self.orders(source)]
            self._orders[target] = list(dict.fromkeys(self._orders.get(target, []) + children))
        self._add(Step(source, target, readers), sites)
        if sites.extent is not None and sites is not x._sites and not (is_onto or undoes):
            self.borders.append(_border(x._sites, kernels, sites.extent))

    def note_windows(self, x: SparseBase, size: Sequence[int], shift: Sequence[int]) -> None:
        grid = self._source(x)
        self._add(Step(grid, grid, _spread(grid, list(map(Window, size, shift)))), x._sites)

    def note_collapse(self, x: SparseBase, sites: SiteSet, axis: int) -> None:
        source = self._source(x)
        kept = [None if n == axis else Window(1, 0) for n in range(x._sites.axes)]
        readers = _spread(source, kept)
        target = tuple(reader and unit for unit, reader in zip(source, readers, strict=True))
        self._add(Step(source, target, readers), sites)

    def note_unbounded(self, action: str) -> None:
        if self.is_exact:
            self._refused = refusal(self.runner.describe(self.runner.running_modules()), action)
            raise self._refused

    def check_same_path(self, first: "Recording") -> None:
        """The reach was worked out from the first call, so it holds only for calls like that."""
        if self.steps != first.steps or len(self.borders) != len(first.borders):
            raise refusal("The model", "runs other layers on some pieces than on others")
        for ours, theirs in zip(self.borders, first.borders, strict=True):
            if ours.extent != theirs.extent and (ours.is_near or theirs.is_near):
                raise refusal("The model", "clips sites to a spatial_shape that it takes from them")

    def orders(self, grid: Grid) -> list[Order]:
        """Those that layers can have given to rows on this grid."""
        return [*self._orders.get(grid, []), Order(is_sorted=True)]

    def grid_of(self, x: SparseBase) -> Grid:
        """Known by its sites, since a model may rebuild a tensor from `coords`, with no scale."""
        coords = x._sites.coords
        grids = [grid for known, grid in reversed(self._known) if known is coords]
        if not grids:
            coords = HOST.adopt(coords)
            grids = [
                grid
                for known, grid in reversed(self._known)
                if known.shape == coords.shape and HOST.equal(HOST.adopt(known), coords)
            ]
        if grids:
            return next((grid for grid in grids if self._scale_of(grid) == x._scale), grids[0])
        # Pruned, joined or sorted sites.
        seen = list(dict.fromkeys(grid for _, grid in reversed(self._known)))
        scaled = [grid for grid in seen if self._scale_of(grid) == x._scale]
        for choices in (scaled, seen):
            if len(grids := [grid for grid in choices if self._holds(grid, coords)]) == 1:
                break
        else:
            self.note_unbounded(_UNKNOWN_SITES)
            grids = scaled or [self._grid_by_scale(x)]
        self._known.append((x._sites.coords, grids[0]))
        return grids[0]

    def latest_sites(self, rows: int) -> tuple[np.ndarray, Grid] | None:
        """The coords and grid that a plain array of so many rows most likely belongs to."""
        fitting = (each for each in reversed(self._known) if len(each[0]) == rows)
        return next(((HOST.adopt(coords), grid) for coords, grid in fitting), None)

    def _is_row_count(self, rows: int) -> bool:
        return any(len(coords) == rows for coords, _ in self._known)

    def _source(self, x: SparseBase) -> Grid:
        if self._is_first:  # A function hides its modules until they run.
            for outermost in self.runner.running_modules()[:1]:
                self.runner.check_eval(outermost)
        self.saw_half_precision |= "float16" in str(x.dtype)
        return self.grid_of(x)

    def _add(self, step: Step, sites: SiteSet) -> None:
        self.steps.append(step)
        self._known.append((sites.coords, step.target))

    def _holds(self, grid: Grid, coords: np.ndarray) -> bool:
        """Whether each row is a site that has been seen on this grid."""
        if coords.shape[1] != 1 + len(self._scale_of(grid)):
            return False
        seen = {id(known): known for known, each in reversed(self._known) if each == grid}
        for known in seen.values():
            coords = coords[find_rows(HOST.adopt(known), coords) < 0]
        return len(coords) == 0

    def _scale_of(self, grid: Grid) -> tuple[Fraction, ...]:
        return tuple(u * s for u, s in zip(grid, self._input_scale, strict=True) if u is not None)

    def _grid_by_scale(self, x: SparseBase) -> Grid:
        if len(x._scale) != len(self._input_scale):
            raise ValueError(
                f"The model builds a {len(x._scale)}D tensor from a {len(self._input_scale)}D one, "
                "so its sites cannot be given to tiles. Remove an axis with sparse_collapse."
            )
        return tuple(own / first for own, first in zip(x._scale, self._input_scale, strict=True))


def _border(inputs: SiteSet, kernels: Sequence[Kernel], extent: Sizes) -> Border:
    highs = zip(kernels, inputs.bounds()[1][1:], extent, strict=True)
    reached = (
        kernel._replace(refines=not kernel.refines).read_by(high, high)[1] >= size
        for kernel, high, size in highs
    )
    return Border(extent, any(reached))


def _spread(grid: Grid, readers: Sequence[Any]) -> tuple[Any, ...]:
    """One for each of the input's axes, from one for each axis that `grid` still has."""
    remaining = iter(readers)
    return tuple(None if unit is None else next(remaining) for unit in grid)
