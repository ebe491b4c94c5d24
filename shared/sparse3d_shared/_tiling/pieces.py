"""Cutting a scene into boxes that fit, with their halos, in a number of voxels."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .reach import EVERYWHERE, Reach, Region, inside

# How full to plan pieces. The rest is for the halos that further cuts add.
_FILL = 0.85
# How many voxels choose a cut. Those on each side are then counted exactly.
_SAMPLE = 1 << 14
# The bound to advise, over the fullest cell seen. The least bound would take a visit to each cell.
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
    """The two parts of `core` that repeat the fewest voxels, or none if it is one cell."""
    parts = max(2, math.ceil(columns.shape[1] / (_FILL * limit)))
    share, sample = parts // 2 / parts, columns[:, :: -(-columns.shape[1] // _SAMPLE)]
    choices = []
    for column, cut, length in _cuts(core, columns, sample, reach, share):
        below, above = (core[column][0], cut - 1), (cut, core[column][1])
        halves = tuple((*core[:column], span, *core[column + 1 :]) for span in (below, above))
        if column == 0:  # Samples need no halo, and an approximation is exact for a whole one.
            return halves
        counts = [
            inside(sample[column, :, None], (reach.needed_along(column - 1, span),)).sum()
            for span in (below, above)
        ]
        choices.append((max(counts[0] / share, counts[1] / (1 - share)), -length, halves))
    return min(choices)[2] if choices else ()


def _cuts(
    core: Region, columns: np.ndarray, sample: np.ndarray, reach: Reach, share: float
) -> Iterator[tuple[int, int, int]]:
    """For each column that can be cut: it, where `share` of the core is below, and its length."""
    for column, (low, high) in enumerate(core):
        if (cell := reach.alignment(column - 1) if column else 1) is None:
            continue
        low, high = max(low, int(columns[column].min())), min(high, int(columns[column].max()))
        if low // cell < high // cell:
            values = sample[column][(sample[column] >= low) & (sample[column] <= high)]
            middle = float(np.quantile(values, share)) if len(values) else (low + high) / 2
            cut = min(max(round(middle / cell), low // cell + 1), high // cell) * cell
            yield column, cut, high - low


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
