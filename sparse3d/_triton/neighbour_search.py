"""Neighbour search on the device. It gives exactly the shared layer's table."""

import torch
import triton
import triton.language as tl

from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.keys import SiteIndex

from .launch import ceil_div, kernel, launch
from .site_items import BLOCK_ITEMS, block_items, load_column, padded


def search(sources: SiteIndex, targets: SiteIndex, geometry: KernelGeometry) -> torch.Tensor:
    # The interpreter's sets are planned on the host, and `as_tensor` shares their memory.
    source_keys, target_coords = _tensor(sources.keys), _tensor(targets.coords).contiguous()
    entries = target_coords.new_empty((len(target_coords), geometry.taps))
    run = geometry.run
    runs = geometry.taps // run
    origins = (low + p for low, p in zip(sources.box.lows[1:], geometry.padding, strict=True))
    launch(
        _search,
        ceil_div(len(entries) * runs, BLOCK_ITEMS),
        source_keys,
        entries if sources.order is None else _tensor(sources.order),
        target_coords,
        entries if targets.order is None else _tensor(targets.order),
        entries,
        int(sources.order is not None),
        int(targets.order is not None),
        len(source_keys),
        len(source_keys).bit_length(),
        len(entries),
        run,
        runs,
        *padded(geometry.kernel),
        *padded(geometry.stride),
        *padded(geometry.dilation),
        *padded(origins, 0),
        sources.box.sizes[0],
        *padded(sources.box.sizes[1:]),
        AXES=len(geometry.kernel),
        IS_CROSS=geometry.is_cross,
        BLOCK=BLOCK_ITEMS,
    )
    return entries


def _tensor(array: object) -> torch.Tensor:
    return array if isinstance(array, torch.Tensor) else torch.as_tensor(array, device="cpu")


@triton.jit
def _along_arm(from_centre: tl.tensor, nearer: tl.tensor, size: tl.tensor) -> tl.tensor:
    """A cross's k along one axis. `nearer` taps of later axes lie between it and the centre."""
    steps, radius = tl.abs(from_centre) - nearer, size // 2
    steps = tl.where((steps > 0) & (steps <= radius), steps, 0)
    return radius + tl.where(from_centre < 0, -steps, steps)


@kernel
def _search(
    keys: tl.tensor,
    source_order: tl.tensor,
    coords: tl.tensor,
    target_order: tl.tensor,
    entries: tl.tensor,
    has_source_order: tl.int32,
    has_target_order: tl.int32,
    source_count: tl.int32,
    halvings: tl.int32,
    target_count: tl.int32,
    run: tl.int32,
    runs: tl.int32,
    kernel_w: tl.int32,
    kernel_x: tl.int32,
    kernel_y: tl.int32,
    kernel_z: tl.int32,
    stride_w: tl.int32,
    stride_x: tl.int32,
    stride_y: tl.int32,
    stride_z: tl.int32,
    dilation_w: tl.int32,
    dilation_x: tl.int32,
    dilation_y: tl.int32,
    dilation_z: tl.int32,
    origin_w: tl.int64,
    origin_x: tl.int64,
    origin_y: tl.int64,
    origin_z: tl.int64,
    samples: tl.int64,
    size_w: tl.int64,
    size_x: tl.int64,
    size_y: tl.int64,
    size_z: tl.int64,
    AXES: tl.constexpr,
    IS_CROSS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # A lane takes one run of one target. Targets go in key order, so searches share paths.
    items = block_items(BLOCK)
    place = items // runs
    tap = (items - place * runs).to(tl.int32) * run
    live = place < target_count
    # Not an `if`, out of which Triton 3.2 wrongly lifts the load on AMD.
    is_ordered = has_target_order != 0
    is_listed = place < tl.where(is_ordered, target_count, 0)
    rows = tl.where(is_ordered, tl.load(target_order + place, is_listed, 0), place)

    if IS_CROSS:
        from_centre = tap - runs // 2
        k_z = _along_arm(from_centre, 0, kernel_z)
        k_y = _along_arm(from_centre, kernel_z // 2, kernel_y)
        k_x = _along_arm(from_centre, kernel_z // 2 + kernel_y // 2, kernel_x)
        k_w = _along_arm(from_centre, kernel_z // 2 + kernel_y // 2 + kernel_x // 2, kernel_w)
    else:
        line = tap // kernel_z
        plane = line // kernel_y
        k_z, k_y, k_w = tap % kernel_z, line % kernel_y, plane // kernel_x
        k_x = plane % kernel_x if AXES > 3 else plane

    sites = coords + rows * (1 + AXES)
    wanted = load_column(sites, 0, live)
    inside = live & (wanted < samples)
    if AXES > 3:
        w = load_column(sites, AXES - 3, live) * stride_w + k_w.to(tl.int64) * dilation_w - origin_w
        wanted, inside = wanted * size_w + w, inside & (w >= 0) & (w < size_w)
    if AXES > 2:
        x = load_column(sites, AXES - 2, live) * stride_x + k_x.to(tl.int64) * dilation_x - origin_x
        wanted, inside = wanted * size_x + x, inside & (x >= 0) & (x < size_x)
    if AXES > 1:
        y = load_column(sites, AXES - 1, live) * stride_y + k_y.to(tl.int64) * dilation_y - origin_y
        wanted, inside = wanted * size_y + y, inside & (y >= 0) & (y < size_y)
    z = load_column(sites, AXES, live) * stride_z + k_z.to(tl.int64) * dilation_z - origin_z
    wanted = wanted * size_z + z

    rank = tl.zeros((BLOCK,), tl.int32)  # Grows, bit by bit, to the number of smaller keys.
    for halving in range(halvings):
        trial = rank + (1 << (halvings - 1 - halving))
        probing = inside & (trial <= source_count)
        rank = tl.where(probing & (tl.load(keys + (trial - 1), probing, 0) < wanted), trial, rank)

    out = entries + rows * (run * runs) + tap
    for step in range(run):
        probing = inside & (rank < source_count)
        found = probing & (tl.load(keys + rank, probing, 0) == wanted + step)
        source = rank
        if has_source_order != 0:
            source = tl.load(source_order + rank, found, 0)
        present = found & (z + step >= 0) & (z + step < size_z)
        tl.store(out + step, tl.where(present, source, -1), live)
        rank += found.to(tl.int32)
