"""What a model returns for one piece, and how the pieces' rows are compared and ordered."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._core.checks import type_name
from .._core.framework import Array, Framework
from .._core.plan_ops import HOST
from .._tensors.sparse import SparseBase
from .keys import find_rows, site_keys
from .reach import Grid
from .recording import Order, Recording

# Of the largest value: more than rounding can differ by, with all digits and with half precision.
_TOLERANCE, _COARSE_TOLERANCE = 1e-4, 3e-2
# Rounding may tip a threshold or an argmax, in one row of so many.
_ROWS_PER_TIE = 1000


@dataclass(frozen=True)
class Rows:
    """Some rows of one output."""

    feats: Array
    coords: np.ndarray
    inputs: np.ndarray | None = None  # Each one's row of the scene, if the model keeps its rows.

    def taken(self, framework: Framework, rows: np.ndarray) -> "Rows":
        feats = framework.take(self.feats, framework.from_plan(rows, self.feats))
        inputs = None if self.inputs is None else self.inputs[rows]
        return Rows(feats, self.coords.take(rows, 0), inputs)

    def mapped(self, function: Callable[[Array], Array]) -> "Rows":
        return replace(self, feats=function(self.feats))


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """The same dicts, lists, tuples and Nones, around what `function` makes of all else."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [map_leaves(function, item) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    return None if value is None else function(value)


def leaves_of(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return leaves


def read_output(
    framework: Framework, leaf: Any, recording: Recording, coords: np.ndarray, inputs: np.ndarray
) -> tuple[Rows, Grid]:
    """One result of a call on `coords`, which are the scene's rows `inputs`."""
    if isinstance(leaf, SparseBase):
        own, grid = HOST.adopt(leaf._sites.coords), recording.grid_of(leaf)
        keeps_rows = grid == recording.input_grid and HOST.equal(own, coords)
        return Rows(leaf.feats, own, inputs if keeps_rows else None), grid
    if isinstance(leaf, framework.array_type) and leaf.shape[:1] == (len(coords),):
        return Rows(leaf, coords, inputs), recording.input_grid
    shape = f" of shape {tuple(leaf.shape)}" if hasattr(leaf, "shape") else ""
    raise ValueError(
        "Tiles can be joined only if the model returns sparse tensors, or arrays with a row for "
        f"each input voxel, alone or in dicts, lists and tuples. For {len(coords)} voxels it "
        f"returned a {type_name(leaf)}{shape}. Tile the layers before that one."
    )


def agree(framework: Framework, ours: Rows, theirs: Rows, is_coarse: bool) -> bool:
    """Whether `theirs` has each of our sites, with the same features but for rounding."""
    if ours.feats.shape[1:] != theirs.feats.shape[1:]:
        return False
    if ours.inputs is not None and theirs.inputs is not None:  # Sites may then repeat.
        rows = find_rows(*(_as_coords(each) for each in (theirs.inputs, ours.inputs)))
    else:
        rows = find_rows(theirs.coords, ours.coords)
    found = np.flatnonzero(rows >= 0)
    left = _values(framework, ours.taken(framework, found).feats)
    right = _values(framework, theirs.taken(framework, rows[found]).feats)
    same = left == right
    if framework.is_floating(ours.feats):
        tolerance = _COARSE_TOLERANCE if is_coarse or ours.feats.itemsize < 4 else _TOLERANCE
        largest = abs(right[np.isfinite(right)]).max(initial=0)
        same = np.isclose(left, right, 0, tolerance * largest, equal_nan=True)
    return len(rows) - same.all(1).sum() <= len(rows) // _ROWS_PER_TIE


def _as_coords(rows: np.ndarray) -> np.ndarray:
    return np.column_stack([np.zeros_like(rows), rows])


def _values(framework: Framework, feats: Array) -> np.ndarray:
    values = HOST.adopt(framework.to_plan(framework.widened(feats)))
    return values.reshape(len(values), math.prod(values.shape[1:]))


def ranks_in(order: Order, coords: np.ndarray, inputs: np.ndarray) -> np.ndarray | None:
    """Numbers that ascend where `coords` are in this order, or None if they cannot be in it."""
    cells, slots = coords, []
    for factor in reversed(order.factors):
        cells, within = np.divmod(cells, (1, *factor))
        slots.append(np.ravel_multi_index(tuple(within.T[:0:-1]), factor[::-1]))
    ranks = site_keys(cells)[0] if order.is_sorted else find_rows(inputs, cells)
    if (ranks < 0).any():
        return None
    return np.argsort(np.lexsort([*slots, ranks])) if slots else ranks


def ascends(ranks: np.ndarray | None, lengths: Sequence[int]) -> bool:
    """Whether each consecutive run of these lengths does."""
    if ranks is None:
        return False
    falls = np.flatnonzero(ranks[1:] < ranks[:-1]) + 1
    return bool(np.isin(falls, np.cumsum(lengths)).all())
