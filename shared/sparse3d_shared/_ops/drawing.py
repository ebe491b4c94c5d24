"""A picture of a tensor's voxels. Only this file uses matplotlib, and only when it draws."""

import math
from typing import Any

import numpy as np

from .._core.checks import INT32_MIN, checked_int, type_name
from .._core.plan_ops import HOST
from .._core.tracing import untraced
from .._geometry.sites import SiteSet
from .._tensors.sparse import SparseBase

_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
# Of the faces across x, y and z. Without shading, neighbours of one colour would merge.
_BRIGHTNESS = (0.7, 0.85, 1.0)
_NAN_COLOUR = "0.6"
# Outlines around more polygons than this would hide their colours.
_MOST_OUTLINED = 8000


@untraced
def draw_voxels(
    x: SparseBase,
    channel: int,
    sample: int,
    frame: int | None,
    ax: Any,
    cmap: Any,
    vmin: float | None,
    vmax: float | None,
    colorbar: bool,
) -> Any:
    try:
        from matplotlib import cm, colors, pyplot, ticker
    except ImportError as error:
        raise ImportError(
            "Drawing needs matplotlib, which is optional. Install it with `pip install matplotlib`."
        ) from error
    cells, values, title = _shown(x, channel, sample, frame)
    is_solid = cells.shape[1] == 3
    limits = colors.Normalize(*_limits(values, vmin, vmax))
    palette = cm.ScalarMappable(limits, pyplot.get_cmap(cmap).with_extremes(bad=_NAN_COLOUR))
    if ax is None:
        figure = pyplot.figure(layout="constrained")
        ax = figure.add_subplot(projection="3d" if is_solid else None)
    elif not isinstance(ax, pyplot.Axes):
        raise TypeError(f"ax must be a matplotlib Axes, got {type_name(ax)}.")
    elif (ax.name == "3d") != is_solid:
        raise ValueError(
            f"A {len(x._scale)}D tensor needs an ax made {'with' if is_solid else 'without'} "
            f'projection="3d", got a {ax.name} one.'
        )
    colours = palette.to_rgba(np.clip(values, limits.vmin, limits.vmax))
    sizes = np.array(x._scale[:3], np.float64)
    (_draw_cubes if is_solid else _draw_squares)(ax, cells, sizes, colours)
    ax.set_title(title)
    if colorbar:
        ticks = ticker.MaxNLocator("auto", integer=not x._framework.is_floating(x.feats))
        ax.figure.colorbar(
            palette, ax=ax, ticks=ticks, label=f"channel {channel}", shrink=0.7, pad=0.1
        )
    return ax


def _shown(
    x: SparseBase, channel: int, sample: int, frame: int | None
) -> tuple[np.ndarray, np.ndarray, str]:
    """The cells to draw, on up to three axes, their float64 values, and what part of `x` it is."""
    framework, channels = x._framework, math.prod(x.feats.shape[1:])
    if channels == 0 or len(x) == 0:
        raise ValueError(f"x must have a sample and a channel to draw, got shape {tuple(x.shape)}.")
    channel = checked_int("channel", channel, -channels, channels - 1)
    sample = checked_int("sample", sample, -len(x), len(x) - 1) % len(x)
    column = framework.detached(x.feats).reshape((x.feats.shape[0], channels))[:, channel]
    values = HOST.adopt(framework.to_plan(framework.widened(column))).astype(np.float64)
    coords = HOST.adopt(x._sites.index.coords)  # The index refuses duplicates, which would hide.
    shown, parts = coords[:, 0] == sample, [f"sample {sample}"] if len(x) > 1 else []
    if coords.shape[1] == 5:
        if frame is None:
            frame = int(coords[shown, 4].min()) if shown.any() else 0
        shown &= coords[:, 4] == checked_int("frame", frame, INT32_MIN)
        parts.append(f"frame {frame}")
    elif frame is not None:
        raise ValueError(
            f"frame is a coordinate on the fourth axis, but x is {coords.shape[1] - 1}D; got "
            f"{frame!r}. Leave it out."
        )
    return coords[shown, 1:4].astype(np.int64), values[shown], ", ".join(parts)


def _limits(values: np.ndarray, vmin: float | None, vmax: float | None) -> tuple[float, float]:
    """The values at the two ends of the colour map."""
    given = [float(limit) for limit in (vmin, vmax) if limit is not None]
    if not np.isfinite(given).all() or (len(given) == 2 and given[0] >= given[1]):
        raise ValueError(f"vmin and vmax must be finite, with vmin < vmax; got {vmin} and {vmax}.")
    known = np.concatenate([values[np.isfinite(values)], given])
    if len(known) == 0:
        return 0, 1
    low = float(known.min() if vmin is None else vmin)
    high = float(known.max() if vmax is None else vmax)
    margin = max(abs(low) / 2, 0.5) * (low == high)
    return low - margin * (vmin is None), high + margin * (vmax is None)


def _draw_squares(ax: Any, cells: np.ndarray, sizes: np.ndarray, colours: np.ndarray) -> None:
    from matplotlib.collections import PolyCollection

    is_strip = cells.shape[1] == 1
    if is_strip:
        cells, sizes = np.pad(cells, ((0, 0), (0, 1))), np.append(sizes, 1)
    ax.add_collection(PolyCollection(list((cells[:, None] + _SQUARE) * sizes), **_style(colours)))
    (left, bottom), (right, top) = _corners(cells, sizes)
    ax.set(xlim=(left, right), ylim=(bottom, top), xlabel="x")
    ax.set(**({"yticks": [], "box_aspect": 0.1} if is_strip else {"ylabel": "y", "aspect": 1}))


def _draw_cubes(ax: Any, cells: np.ndarray, sizes: np.ndarray, colours: np.ndarray) -> None:
    from matplotlib.ticker import MaxNLocator
    from mpl_toolkits.mplot3d.art3d import Poly3DCollection  # type: ignore[import-untyped]

    if len(cells):
        faces, shaded = _outer_faces(cells, colours)
        ax.add_collection3d(Poly3DCollection(faces * sizes, **_style(shaded)))
    low, high = _corners(cells, sizes)
    spans = high - low
    for name, start, end, share in zip("xyz", low, high, spans / spans.max(), strict=True):
        ax.set(**{f"{name}lim": (start, end), f"{name}label": name})
        ticks = MaxNLocator(math.ceil(5 * share), integer=end - start >= 1, min_n_ticks=1)
        getattr(ax, f"{name}axis").set_major_locator(ticks)
    ax.set_box_aspect(spans, zoom=0.9)


def _outer_faces(cells: np.ndarray, colours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (F, 4, 3) corners of the faces that no neighbour covers, and their shaded colours."""
    coords = np.pad(cells, ((0, 0), (1, 0)))
    index = SiteSet(HOST, coords.astype(np.int32), 1).index
    faces, shaded = [], []
    for axis, brightness in enumerate(_BRIGHTNESS):
        for side in (0, 1):
            step = np.insert([0, 0, 0], 1 + axis, 2 * side - 1)
            is_open = index.lookup(coords + step) < 0
            faces.append(cells[is_open, None] + np.insert(_SQUARE, axis, side, axis=1))
            shaded.append(colours[is_open] * (brightness, brightness, brightness, 1))
    return np.concatenate(faces), np.concatenate(shaded)


def _corners(cells: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if len(cells) == 0:
        return 0 * sizes, sizes
    return cells.min(0) * sizes, (cells.max(0) + 1) * sizes


def _style(colours: np.ndarray) -> dict[str, Any]:
    if len(colours) > _MOST_OUTLINED:  # Smoothed edges would leave pale seams.
        return {"facecolors": colours, "linewidths": 0, "antialiaseds": False}
    return {"facecolors": colours, "edgecolors": colours * (0.7, 0.7, 0.7, 1), "linewidths": 0.3}
