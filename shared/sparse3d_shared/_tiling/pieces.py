"""Cutting a scene into boxes that fit, with their halos, in a number of voxels."""

import math
from typing import NamedTuple

import numpy as np

from .reach import EVERYWHERE, Reach, Region, Span, inside

# How full to plan pieces. The rest is for the halos that further cuts add.
_FILL = 0.85
# How many voxels choose a cut. Those on each side are then counted exactly.
_SAMPLE = 1 << 14
# The shares of a box's voxels at which a cut is tried.
_SHARES = np.array([12, 11, 13, 10, 14, 9, 15, 8, 16]) / 24
# An error advises a max_voxels this many times the largest piece found that cannot be cut. Finding
# the least bound that works would mean trying every such piece.
_HEADROOM = 1.25


class Piece(NamedTuple):
    core: Region  # It owns the outputs in here. No two cores overlap.
    rows: np.ndarray  # The inputs that it needs, ascending.


def plan_pieces(coords: np.ndarray, reach: Reach, max_voxels: int, keeps_rows: bool) -> list[Piece]:
    """With `keeps_rows`, a core that holds no input has no output either."""
    whole = Piece((EVERYWHERE,) * coords.shape[1], np.arange(len(coords), dtype=np.int32))
    pieces, pending = [], [(whole, np.ascontiguousarray(coords.T))]
    limit, fullest = max_voxels, None
    while pending:
        piece, columns = pending.pop()
        count = len(piece.rows)
        if count > limit and (cores := _halves(piece.core, columns, reach, limit)):
            for core in reversed(cores):
                kept = np.flatnonzero(inside(columns.T, reach.needed(core)))
                pending.append((Piece(core, piece.rows[kept]), columns.take(kept, 1)))
        elif count == 0 or (keeps_rows and not inside(columns.T, piece.core).any()):
            continue
        elif count > limit:
            limit, fullest = math.ceil(count * _HEADROOM), piece
        elif fullest is None:
            pieces.append(piece)
    if fullest is not None:
        raise _too_few(coords, reach, fullest, max_voxels, min(limit, len(coords)))
    return pieces


def _halves(core: Region, columns: np.ndarray, reach: Reach, limit: int) -> tuple[Region, ...]:
    """The two parts of `core` that promise the least work, or none if it is one cell."""
    step = -(-columns.shape[1] // _SAMPLE)
    choices = []
    for column, (low, high) in enumerate(core):
        if (cell := reach.alignment(column - 1) if column else 1) is None:
            continue
        sample = np.sort(columns[column, ::step]).astype(np.int64)
        held = max(low, int(columns[column].min())), min(high, int(columns[column].max()))
        for cut in _cuts(sample, held, cell):
            spans = (low, cut - 1), (cut, high)
            halves = tuple((*core[:column], span, *core[column + 1 :]) for span in spans)
            if column == 0:  # Samples need no halo, and an approximation is exact for a whole one.
                return halves
            needs = [reach.needed_along(column - 1, span) for span in spans]
            counts = [step * len(_within(sample, need)) for need in needs]
            parts = sum(1 if n <= limit else math.ceil(n / (_FILL * limit)) for n in counts)
            choices.append((parts, sum(counts), held[0] - held[1], halves))
    return min(choices)[-1] if choices else ()


def _cuts(sample: np.ndarray, held: Span, cell: int) -> list[int]:
    """Multiples of `cell` that divide the voxels in `held`, the most even first."""
    first, last = held[0] // cell + 1, held[1] // cell
    if first > last:
        return []
    values = _within(sample, held)
    places = values[(_SHARES * len(values)).astype(int)] if len(values) else [sum(held) / 2]
    return list(dict.fromkeys(min(max(round(each / cell), first), last) * cell for each in places))


def _within(ascending: np.ndarray, span: Span) -> np.ndarray:
    low, high = max(span[0], EVERYWHERE[0]), min(span[1], EVERYWHERE[1])
    return ascending[slice(*np.searchsorted(ascending, [low, high + 1]))]


def _too_few(
    coords: np.ndarray, reach: Reach, fullest: Piece, max_voxels: int, enough: int
) -> ValueError:
    needed = coords[fullest.rows]
    box = " x ".join(str(size + 1) for size in np.ptp(needed[:, 1:].astype(np.int64), axis=0))
    centre = tuple(np.median(needed, 0).astype(int).tolist())
    remedy = "" if reach.halo is None else ", or a smaller halo"
    return ValueError(
        f"The scene needs max_voxels={enough}{remedy}; got {max_voxels}. With its halo, the "
        f"smallest piece around {centre} spans {box} cells and holds {len(needed)} voxels. A "
        "bound of several times that is much faster."
    )
