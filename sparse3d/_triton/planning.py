"""Keys, strided output sites and transposed tables, exactly as the shared layer plans them."""

import math

import torch
import triton
import triton.language as tl

from sparse3d_shared._core.plan_ops import Survey
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.keys import Box

from .launch import ceil_div, kernel, launch
from .site_items import BLOCK_ITEMS, block_items, load_column, padded

# Marking a byte per cell beats sorting keys up to about here, and takes no more memory.
_CELLS_PER_CANDIDATE = 16
_MOST_CELLS = 1 << 30
_CANDIDATES_PER_SORT = 1 << 26
_SURVEY_PROGRAMS, _SURVEY_ROWS = 128, 2048


def survey(coords: torch.Tensor) -> Survey:
    count, width = coords.shape
    found = coords.new_empty((min(_SURVEY_PROGRAMS, ceil_div(count, _SURVEY_ROWS)), 3, width))
    launch(
        _survey,
        len(found),
        *(coords.contiguous(), found, count),
        WIDTH=width,
        LANES=1 << (width - 1).bit_length(),
        ROWS=_SURVEY_ROWS,
        num_warps=8,
    )
    inverted_lows, highs, disorder = found.cpu().numpy().max(0)
    return Survey((~inverted_lows).tolist(), highs.tolist(), not disorder[0])


def keys(box: Box, coords: torch.Tensor) -> torch.Tensor:
    count, coords = len(coords), coords.contiguous()
    out = coords.new_empty(count, dtype=torch.int64)
    launch(
        _keys,
        ceil_div(count, BLOCK_ITEMS),
        coords,
        out,
        count,
        *_frame(box),
        AXES=len(box.sizes) - 1,
        BLOCK=BLOCK_ITEMS,
    )
    return out


def coords(box: Box, keys: torch.Tensor) -> torch.Tensor:
    count, keys = len(keys), keys.contiguous()
    out = keys.new_empty((count, len(box.sizes)), dtype=torch.int32)
    launch(
        _coords,
        ceil_div(count, BLOCK_ITEMS),
        keys,
        out,
        count,
        *_frame(box),
        AXES=len(box.sizes) - 1,
        BLOCK=BLOCK_ITEMS,
    )
    return out


def covering_keys(box: Box, coords: torch.Tensor, geometry: KernelGeometry) -> torch.Tensor:
    """The ascending keys of the cells of `box` whose box-shaped window holds one of `coords`."""
    axes = geometry.axes()
    per_row = math.prod(ceil_div(k, s) if d == 1 else k for k, s, _, d in axes)
    origins = [low * s - p for low, (_, s, p, _) in zip(box.lows[1:], axes, strict=True)]
    marking = box.volume <= min(_CELLS_PER_CANDIDATE * per_row * len(coords), _MOST_CELLS)

    def propose(rows: torch.Tensor, marks: torch.Tensor, listed: torch.Tensor) -> None:
        count = len(rows) * per_row
        launch(
            _propose,
            ceil_div(count + 1, BLOCK_ITEMS),
            *(rows, marks, listed, int(marking), count),
            *(*padded(origins, 0), *padded(box.sizes[1:]), box.volume),
            *(*padded(geometry.kernel), *padded(geometry.stride), *padded(geometry.dilation)),
            AXES=len(axes),
            PER_ROW=per_row,
            BLOCK=BLOCK_ITEMS,
        )

    coords, found = coords.contiguous(), coords.new_empty(0, dtype=torch.int64)
    if marking:
        marks = coords.new_zeros(box.volume, dtype=torch.int8)
        propose(coords, marks, found)
        return marks.nonzero()[:, 0]
    for rows in coords.split(max(1, _CANDIDATES_PER_SORT // per_row)):
        listed = found.new_empty(len(rows) * per_row + 1)
        propose(rows, coords.new_empty(0, dtype=torch.int8), listed)
        listed = torch.cat([found, listed]) if len(found) else listed
        # Narrow keys sort twice as fast. The last key is the one that stands for none.
        found = torch.unique(listed.int() if box.volume < 2**31 else listed)[:-1].long()
    return found


def transposed(entries: torch.Tensor, source_count: int) -> torch.Tensor:
    count, taps = entries.numel(), entries.shape[1]
    out = entries.new_full((source_count, taps), -1)
    launch(
        _transpose,
        ceil_div(count, BLOCK_ITEMS),
        entries.contiguous(),
        out,
        count,
        taps,
        BLOCK=BLOCK_ITEMS,
    )
    return out


def _frame(box: Box) -> tuple[int, ...]:
    return *padded(box.lows[1:], 0), *padded(box.sizes[1:])


@kernel
def _survey(
    coords: tl.tensor,
    found: tl.tensor,
    count: tl.int64,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program's inverted lows, its highs, and whether a row fails to exceed the one before."""
    lane = tl.arange(0, LANES)
    column = lane if LANES == WIDTH else tl.minimum(lane, WIDTH - 1)  # Spare lanes repeat the last.
    inverted_lows = tl.full((LANES,), -(2**31), tl.int32)
    highs, disorder = inverted_lows, 0
    for block in range(tl.program_id(0), tl.cdiv(count, ROWS).to(tl.int32), tl.num_programs(0)):
        rows = tl.minimum(tl.arange(0, ROWS).to(tl.int64) + block * ROWS, count - 1)
        sites = tl.load(coords + rows[:, None] * WIDTH + column[None, :])
        before = tl.load(coords + tl.maximum(rows - 1, 0)[:, None] * WIDTH + column[None, :])
        # Each lane outweighs all later ones, so the first that differs gives the sign.
        signs = (sites > before).to(tl.int32) - (sites < before).to(tl.int32)
        falls = (tl.sum(signs << (LANES - 1 - lane)[None, :], 1) <= 0) & (rows > 0)
        disorder |= tl.max(falls.to(tl.int32), 0)
        inverted_lows = tl.maximum(inverted_lows, tl.min(sites, 0) ^ -1)
        highs = tl.maximum(highs, tl.max(sites, 0))
    found += tl.program_id(0) * 3 * WIDTH + lane
    tl.store(found, inverted_lows, lane < WIDTH)
    tl.store(found + WIDTH, highs, lane < WIDTH)
    tl.store(found + 2 * WIDTH, disorder, lane < WIDTH)


@kernel
def _keys(
    coords: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    low_w: tl.int64,
    low_x: tl.int64,
    low_y: tl.int64,
    low_z: tl.int64,
    size_w: tl.int64,
    size_x: tl.int64,
    size_y: tl.int64,
    size_z: tl.int64,
    AXES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = block_items(BLOCK)
    live, sites = rows < count, coords + rows * (1 + AXES)
    key = load_column(sites, 0, live)
    if AXES > 3:
        key = key * size_w + load_column(sites, AXES - 3, live) - low_w
    if AXES > 2:
        key = key * size_x + load_column(sites, AXES - 2, live) - low_x
    if AXES > 1:
        key = key * size_y + load_column(sites, AXES - 1, live) - low_y
    tl.store(out + rows, key * size_z + load_column(sites, AXES, live) - low_z, live)


@triton.jit
def _store_cell(
    out: tl.tensor, key: tl.tensor, low: tl.tensor, size: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Stores the cell along the key's last axis, and returns the key of the axes before it."""
    rest = key // size
    tl.store(out, (key - rest * size + low).to(tl.int32), live)
    return rest


@kernel
def _coords(
    keys: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    low_w: tl.int64,
    low_x: tl.int64,
    low_y: tl.int64,
    low_z: tl.int64,
    size_w: tl.int64,
    size_x: tl.int64,
    size_y: tl.int64,
    size_z: tl.int64,
    AXES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = block_items(BLOCK)
    live, sites = rows < count, out + rows * (1 + AXES)
    key = _store_cell(sites + AXES, tl.load(keys + rows, live, 0), low_z, size_z, live)
    if AXES > 1:
        key = _store_cell(sites + (AXES - 1), key, low_y, size_y, live)
    if AXES > 2:
        key = _store_cell(sites + (AXES - 2), key, low_x, size_x, live)
    if AXES > 3:
        key = _store_cell(sites + (AXES - 3), key, low_w, size_w, live)
    tl.store(sites, key.to(tl.int32), live)


@kernel
def _transpose(
    entries: tl.tensor, out: tl.tensor, count: tl.int64, taps: tl.int32, BLOCK: tl.constexpr
) -> None:
    items = block_items(BLOCK)
    sources, targets = tl.load(entries + items, items < count, -1).to(tl.int64), items // taps
    tl.store(out + (sources - targets) * taps + items, targets.to(tl.int32), sources >= 0)


@triton.jit
def _output(
    cell: tl.tensor,
    choices: tl.tensor,
    size: tl.tensor,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
) -> tl.tensor:
    """One of the outputs along an axis that read `cell`, or -1. Both count from the box's edge.

    The lowest digit of `choices` says which, and the other digits are returned too.
    """
    # Without dilation, only taps a whole number of strides apart can read one cell.
    COUNT: tl.constexpr = (TAPS + STRIDE - 1) // STRIDE if DILATION == 1 else TAPS
    tap = cell % STRIDE + choices % COUNT * STRIDE if DILATION == 1 else choices % COUNT
    rest = cell - tap * DILATION
    output = rest // STRIDE
    exists = (cell >= 0) & (rest >= 0) & (output * STRIDE == rest) & (tap < TAPS)
    return tl.where(exists & (output < size), output, -1), choices // COUNT


@kernel
def _propose(
    coords: tl.tensor,
    marks: tl.tensor,
    listed: tl.tensor,
    marking: tl.int32,
    count: tl.int64,
    origin_w: tl.int64,
    origin_x: tl.int64,
    origin_y: tl.int64,
    origin_z: tl.int64,
    size_w: tl.int64,
    size_x: tl.int64,
    size_y: tl.int64,
    size_z: tl.int64,
    volume: tl.int64,
    TAPS_W: tl.constexpr,
    TAPS_X: tl.constexpr,
    TAPS_Y: tl.constexpr,
    TAPS_Z: tl.constexpr,
    STRIDE_W: tl.constexpr,
    STRIDE_X: tl.constexpr,
    STRIDE_Y: tl.constexpr,
    STRIDE_Z: tl.constexpr,
    DILATION_W: tl.constexpr,
    DILATION_X: tl.constexpr,
    DILATION_Y: tl.constexpr,
    DILATION_Z: tl.constexpr,
    AXES: tl.constexpr,
    PER_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Marks each candidate's key, or lists it: `volume` for none, and once more at the end."""
    items = block_items(BLOCK)
    live, sites = items < count, coords + items // PER_ROW * (1 + AXES)
    key, exists, choices = load_column(sites, 0, live), live, items % PER_ROW
    if AXES > 3:
        w = load_column(sites, AXES - 3, live) - origin_w
        w, choices = _output(w, choices, size_w, TAPS_W, STRIDE_W, DILATION_W)
        key, exists = key * size_w + w, exists & (w >= 0)
    if AXES > 2:
        x = load_column(sites, AXES - 2, live) - origin_x
        x, choices = _output(x, choices, size_x, TAPS_X, STRIDE_X, DILATION_X)
        key, exists = key * size_x + x, exists & (x >= 0)
    if AXES > 1:
        y = load_column(sites, AXES - 1, live) - origin_y
        y, choices = _output(y, choices, size_y, TAPS_Y, STRIDE_Y, DILATION_Y)
        key, exists = key * size_y + y, exists & (y >= 0)
    z = load_column(sites, AXES, live) - origin_z
    z, choices = _output(z, choices, size_z, TAPS_Z, STRIDE_Z, DILATION_Z)
    key, exists = key * size_z + z, exists & (z >= 0)
    if marking != 0:
        tl.store(marks + key, 1, exists)  # Writers that race all write the same.
    else:
        tl.store(listed + items, tl.where(exists, key, volume), items <= count)
