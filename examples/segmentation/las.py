"""LAS and LAZ files: their points in chunks, their units, and the header of a copy."""

import copy
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import laspy
import numpy as np
import pyproj

SUFFIXES = (".las", ".laz")
UNITS = {"metre": 1.0, "foot": 0.3048, "us-foot": 1200 / 3937}
CHUNK = 1_000_000  # Points.

_Fields = laspy.DecompressionSelection
ALL_FIELDS = _Fields.all()
# LAZ 1.4 can leave the others packed, which is much faster.
MODEL_FIELDS = _Fields.base() | _Fields.Z | _Fields.CLASSIFICATION | _Fields.INTENSITY

# GeoTIFF's keys. laspy reads only the code of a horizontal system from them.
_MODEL_TYPE, _PROJECTED, _GEOGRAPHIC = 1024, 1, 2
_HORIZONTAL_UNIT, _VERTICAL_SYSTEM, _VERTICAL_UNIT = 3076, 4096, 4099


def warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)


@contextmanager
def _reading(path: Path, fields: Any = ALL_FIELDS) -> Iterator[Any]:
    try:
        with laspy.open(path, decompression_selection=fields) as reader:
            if reader.header.point_count == 0:
                raise SystemExit(f"{path} holds no points.")
            yield reader
    except Exception as error:  # laspy and its decompressor raise many kinds.
        raise SystemExit(f"Cannot read {path} as LAS or LAZ: {error}") from error


def read_header(path: Path) -> Any:
    with _reading(path) as reader:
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


def metres_per_unit(name: str, header: Any, unit: str | None = None) -> np.ndarray:
    """Along x, y and z. Heights take the horizontal unit if the header gives them none."""
    if unit is not None:
        return np.full(3, UNITS[unit])
    try:
        horizontal, vertical = _declared_units(name, header)
    except pyproj.exceptions.CRSError as error:
        raise SystemExit(
            f"Cannot read the coordinate system of {name}: {error}. Give its unit with --unit."
        ) from error
    if horizontal is None:
        (east, north, _), spans = np.maximum(-header.mins, header.maxs), header.maxs - header.mins
        if east <= 360 and north <= 90 and spans[:2].max() < min(1, spans[2] / 10):
            raise _unprojected(name, "seems to be in degrees (if not, give its --unit)")
        horizontal = 1.0
    return np.array([horizontal, horizontal, vertical or horizontal])


def _declared_units(name: str, header: Any) -> tuple[float | None, float | None]:
    records = [*header.vlrs, *(header.evlrs or ())]
    keys = {k.id: k.value_offset for each in records for k in getattr(each, "geo_keys", ())}
    has_wkt = any(
        isinstance(each, laspy.vlrs.known.WktCoordinateSystemVlr) and each.string
        for each in records
    )
    system = header.parse_crs()
    if system and system.is_geographic and not has_wkt and keys.get(_MODEL_TYPE) == _PROJECTED:
        system = None  # The datum of a projection that has no code.
    if system.is_geographic if system else keys.get(_MODEL_TYPE) == _GEOGRAPHIC:
        raise _unprojected(name, "is in degrees")
    if system and system.is_geocentric:
        raise _unprojected(name, "is in earth-centred coordinates")
    axes = (
        {a.direction == "up": a.unit_conversion_factor for a in system.axis_info} if system else {}
    )
    lengths = pyproj.database.get_units_map("EPSG", "linear").values()
    by_code = {int(unit.code): unit.conv_factor for unit in lengths}
    horizontal, vertical = (by_code.get(keys.get(k, 0)) for k in (_HORIZONTAL_UNIT, _VERTICAL_UNIT))
    if vertical is None and keys.get(_VERTICAL_SYSTEM) in _vertical_codes():
        vertical = pyproj.CRS.from_epsg(keys[_VERTICAL_SYSTEM]).axis_info[0].unit_conversion_factor
    if has_wkt:
        return axes.get(False) or horizontal, axes.get(True) or vertical
    return horizontal or axes.get(False), vertical or axes.get(True)


def _vertical_codes() -> set[int]:
    """GeoTIFF 1.0 has codes of its own too, which name no unit."""
    return set(map(int, pyproj.get_codes("EPSG", "VERTICAL_CRS", allow_deprecated=True)))


def _unprojected(name: str, problem: str) -> SystemExit:
    return SystemExit(
        f"{name} {problem}, and the model needs lengths along a map. Project it first, to its UTM "
        "zone for example, with PDAL's filters.reprojection or LAStools' las2las."
    )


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
