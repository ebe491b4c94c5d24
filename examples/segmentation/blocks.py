"""Classifying a scan that does not fit in memory, whatever the order of its points.

Each chunk's voxels are filed on disk under the blocks of ground that need them. A block is then
classified with a margin as wide as the model sees, so no seam shows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

import numpy as np

import sparse3d_shared
from examples.segmentation import data
from examples.segmentation.runs import Classifier
from examples.segmentation.survey import Survey

BLOCK_POINTS = 3_000_000

_FAR = 2**40
# A voxel as one chunk saw it. Other chunks may hold more of its points.
_RECORD = np.dtype([("coords", "i4", 4), ("sums", "f4", data.FEATURES), ("number", "i8")])


@dataclass
class Block:
    lows: np.ndarray  # Voxels along x and y.
    ends: np.ndarray
    runs: list[tuple[int, int]] = field(default_factory=list)  # Byte offsets and record counts.


def coarsest_voxel(widths: list[int]) -> int:
    return 2 ** (len(widths) - 1)


def margin(widths: list[int]) -> int:
    """How far the U-Net sees beyond a block whose edges are multiples of its coarsest voxel."""
    return 6 * coarsest_voxel(widths)


def split(block: Block, places: np.ndarray, counts: np.ndarray, step: int) -> list[Block]:
    """Blocks of `BLOCK_POINTS` or fewer, from how many points lie around each place."""
    parts = math.ceil(counts.sum() / BLOCK_POINTS)
    axis = np.ptp(places, axis=0).argmax()
    order = np.argsort(places[:, axis])
    middle = np.searchsorted(counts[order].cumsum(), counts.sum() * (parts // 2) / max(parts, 1))
    cut = int(places[order[middle], axis] // step + 1) * step
    is_below, is_axis = places[:, axis] < cut, np.arange(2) == axis
    if parts <= 1 or is_below.all():
        return [block]
    below = Block(block.lows, np.where(is_axis, cut, block.ends))
    above = Block(np.where(is_axis, cut, block.lows), block.ends)
    return [
        *split(below, places[is_below], counts[is_below], step),
        *split(above, places[~is_below], counts[~is_below], step),
    ]


class Blocks:
    """`add` each chunk, `classify` each block, and then ask for `classes` chunk by chunk."""

    def __init__(
        self, survey: Survey, voxel_size: float, widths: list[int], scratch: IO[bytes]
    ) -> None:
        everywhere = Block(np.full(2, -_FAR), np.full(2, _FAR))
        self.all = split(
            everywhere, survey.places / voxel_size, survey.counts, coarsest_voxel(widths)
        )
        self._voxel_size, self._margin, self._scratch = voxel_size, margin(widths), scratch
        # For each chunk: where its points' voxels are filed, and where its voxels' classes will be.
        self._chunks: list[tuple[tuple[int, int], tuple[int, int]]] = []

    def add(self, chunk: data.Tile) -> None:
        sums, coords, voxel_of_point = data.voxel_sums([chunk], self._voxel_size)
        classes = self._file(np.zeros(len(coords), np.uint8))
        self._chunks.append((self._file(voxel_of_point.astype(np.int32)), classes))
        records = np.empty(len(coords), _RECORD)
        records["coords"], records["sums"] = coords, sums[:, : data.FEATURES]
        records["number"] = classes[0] + np.arange(len(coords))
        x, y = coords[:, 1:3].T.astype(np.int64, order="C")  # They are sorted by x.
        for block in self.all:
            lows, ends = block.lows - self._margin, block.ends + self._margin
            strip = slice(*np.searchsorted(x, [lows[0], ends[0]]))
            needed = records[strip][(y[strip] >= lows[1]) & (y[strip] < ends[1])]
            if len(needed):
                block.runs.append(self._file(needed))

    def classify(self, block: Block, classify: Classifier) -> None:
        sums, coords = np.empty((0, data.FEATURES), np.float32), np.empty((0, 4), np.int32)
        for records in self._batches(block):
            sums, coords = sparse3d_shared.merge_duplicates(
                np.concatenate([sums, records["sums"]]),
                np.concatenate([coords, records["coords"]]),
                reduce="sum",
            )
            del records
        if len(coords) == 0:
            return
        classes = classify(data.Voxels.from_sums(sums, coords, np.empty(0, int)))
        self._scratch.flush()
        for records in self._batches(block):
            xy = records["coords"][:, 1:3]
            owned = records[((xy >= block.lows) & (xy < block.ends)).all(1)]
            rows = sparse3d_shared.voxelize(owned["coords"][:, 1:], None, 1, onto=coords)[2]
            self._write_classes(owned["number"], classes[rows])

    def classes(self) -> Iterator[np.ndarray]:
        """The class of each point of each chunk."""
        for voxel_of_point, classes in self._chunks:
            yield self._read(classes, np.uint8)[self._read(voxel_of_point, np.int32)]

    def _write_classes(self, places: np.ndarray, classes: np.ndarray) -> None:
        np.memmap(self._scratch, np.uint8, "r+")[places] = classes

    def _batches(self, block: Block) -> Iterator[np.ndarray]:
        """A block's records, in bounded parts: a dense scan has any number for one voxel."""
        parts: list[np.ndarray] = []
        for run in block.runs:
            parts.append(self._read(run, _RECORD))
            if run is block.runs[-1] or sum(map(len, parts)) >= BLOCK_POINTS // 2:
                yield np.concatenate(parts)
                parts = []

    def _file(self, array: np.ndarray) -> tuple[int, int]:
        offset = self._scratch.seek(0, 2)
        self._scratch.write(array.tobytes())
        return offset, len(array)

    def _read(self, run: tuple[int, int], dtype: np.typing.DTypeLike) -> np.ndarray:
        self._scratch.seek(run[0])
        return np.frombuffer(self._scratch.read(run[1] * np.dtype(dtype).itemsize), dtype)
