"""LAS and LAZ files: their points in chunks, and the header of a copy."""

import copy
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import laspy
import numpy as np

SUFFIXES = (".las", ".laz")
CHUNK = 1_000_000  # Points.

_Fields = laspy.DecompressionSelection
ALL_FIELDS = _Fields.all()
# The fields that the model reads. In LAZ 1.4 the rest need not be decompressed, which saves time.
MODEL_FIELDS = _Fields.base() | _Fields.Z | _Fields.CLASSIFICATION | _Fields.INTENSITY


def warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)


@contextmanager
def _reading(path: Path, fields: Any = ALL_FIELDS) -> Iterator[Any]:
    try:
        with laspy.open(path, decompression_selection=fields) as reader:
            scales, offsets = reader.header.scales, reader.header.offsets
            if not (np.isfinite([scales, offsets]).all() and scales.all()):
                raise ValueError(f"its header has the scales {scales} and the offsets {offsets}.")
            yield reader
    except Exception as error:  # laspy and its decompressor raise many kinds.
        raise SystemExit(f"Cannot read {path} as LAS or LAZ: {error}") from error


def count_points(path: Path) -> int:
    with _reading(path) as reader:
        return reader.header.point_count


def read_header(path: Path) -> Any:
    with _reading(path) as reader:
        if reader.header.point_count == 0:
            raise SystemExit(f"{path} holds no points.")
        return reader.header


def read_chunks(path: Path, size: int | None = None, fields: Any = ALL_FIELDS) -> Iterator[Any]:
    """The points in file order, `size` or `CHUNK` at a time."""
    with _reading(path, fields) as reader:
        promised, found = reader.header.point_count, 0
        for points in reader.chunk_iterator(size or CHUNK):
            found += len(points)
            if found < reader.points_read:
                break
            yield points
        if found != promised:
            raise SystemExit(f"{path} is cut short: {found} of {promised} points are there.")


def header_of_copy(name: str, header: Any) -> Any:
    """The same header, as far as laspy can write it. Any failure comes now, before the work."""
    header = copy.deepcopy(header)
    for records in (header.vlrs, header.evlrs or []):
        # COPC's index holds the byte offsets of points, which compressing them again moves.
        records[:] = [each for each in records if each.user_id != "copc"]
    if str(header.version) not in laspy.supported_versions():
        header.version = laspy.LasHeader(point_format=header.point_format.id).version
    if header.global_encoding.waveform_data_packets_internal:
        warn(f"{name} holds waveforms, which laspy cannot carry into the copy.")
        header.global_encoding.waveform_data_packets_internal = False
        header.start_of_waveform_data_packet_record = 0
    try:
        with writing(io.BytesIO(), header, compress=False):
            return header
    except Exception as error:  # As in reading.
        raise SystemExit(f"Cannot write a copy of {name}: {error}") from error


@contextmanager
def writing(file: Any, header: Any, compress: bool) -> Iterator[Any]:
    # Real headers hold accented names, which "ignore" passes through as they are.
    with laspy.LasWriter(file, header, compress, encoding_errors="ignore") as writer:
        yield writer
        if header.evlrs:
            writer.write_evlrs(header.evlrs)
