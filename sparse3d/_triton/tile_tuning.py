"""The tiles that `sparse3d tune` tries on a card, and those that it has chosen."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import triton

from sparse3d_shared._backends.tuning import Setting, Tuning, Workload

from .cards import Card, card_of
from .tiles import HALF_ROWS, WIDTHS, Tile, clipped, listed_tile, setting_name

_CROWDS = {"gather": (1,), "weight": (1, 2, 3, 4, 6, 8, 16, 32)}
_DTYPES = {"half": "float16", "tf32": "tf32", "float32": "float32"}
# Two shells for each width: one that barely fills a large card, and one that overflows its cache.
_RESOLUTIONS = {16: (160, 640), 32: (160, 640), 64: (160, 640), 128: (128, 400), 256: (96, 256)}


class TileTuning(Tuning):
    def __init__(self, card: Card, name: str) -> None:
        device = f"{name}, {card.architecture}, {card.processors} processors"
        super().__init__("triton", device, [torch, triton], _settings(card))
        self.card = card


@functools.cache
def tuning_of(device: torch.device) -> TileTuning:
    name = "interpreter" if device.type == "cpu" else torch.cuda.get_device_name(device)
    return _shared_by_like_cards(card_of(device), name)


_shared_by_like_cards = functools.cache(TileTuning)


def _settings(card: Card) -> Iterator[Setting]:
    rows = listed_tile(card, "gather", "half", WIDTHS[0]).rows
    workloads = [each for width in (32, 128) for each in _workloads("gather", "half", width)]
    yield Setting(HALF_ROWS, rows, (64, 128), workloads)
    precisions = [each for each in _DTYPES if each != "tf32" or card.has_tf32]
    for precision, product, width in itertools.product(precisions, _CROWDS, WIDTHS):
        default, shape = listed_tile(card, product, precision, width), (product, precision, width)
        # Of tiles that this width cuts down to the same one, the last stands for all.
        tiles = [*_candidates(card, default, *shape), default]
        distinct = {clipped(tile, product, width, width): tuple(tile) for tile in tiles}
        yield Setting(
            setting_name(*shape), tuple(default), [*distinct.values()], _workloads(*shape)
        )


def _workloads(product: Any, precision: str, width: int) -> list[Workload]:
    return [Workload(product, _DTYPES[precision], width, each) for each in _RESOLUTIONS[width]]


def _candidates(card: Card, default: Tile, product: str, precision: str, width: int) -> list[Tile]:
    is_half = precision == "half"
    widest = min(width, 256 if is_half else 128)
    columns = sorted({widest, min(widest, 128 if is_half else 64)})
    depths = (32, 64) if is_half else (16, 32)
    if product == "gather":
        blocks = [(default.rows, each) for each in columns]
    else:
        blocks = [(min(each, 128), each) for each in columns]
        depths = (2 * depths[0], 2 * depths[1]) if width <= 64 else depths
    # Loading through an index takes two stages per buffer.
    stages = ((5, 7) if is_half else (3, 5)) if card.is_nvidia else (1, 2)
    return [
        Tile(*block, depth, warps, stage, crowd)
        for block, depth, stage in itertools.product(blocks, depths, stages)
        for warps in ((2, 4) if block[0] * block[1] <= 64 * 64 else (4, 8))
        if block[0] * block[1] <= 32 * warps * (128 if is_half else 64)  # The sums' registers.
        for crowd in _CROWDS[product]
    ]
