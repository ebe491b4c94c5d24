"""How many metres on the ground a scan's units are, by its header."""

from typing import Any

import laspy
import numpy as np
import pyproj

UNITS = {"metre": 1.0, "foot": 0.3048, "us-foot": 1200 / 3937}

# GeoTIFF's keys. laspy reads only the code of a horizontal system from them.
_MODEL_TYPE, _PROJECTED, _GEOGRAPHIC, _GEOCENTRIC = 1024, 1, 2, 3
_PROJECTION, _HORIZONTAL_UNIT, _VERTICAL_SYSTEM, _VERTICAL_UNIT = 3072, 3076, 4096, 4099
_USER_DEFINED = 32767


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
        if _looks_like_degrees(header):
            raise _unprojected(name, "seems to be in degrees (if not, give its --unit)")
        horizontal = 1.0
    across = horizontal / _mercator_stretch(header)
    return np.array([across, across, vertical or horizontal])


def _looks_like_degrees(header: Any) -> bool:
    if (abs(np.array([header.mins, header.maxs])[:, :2]) > [360, 90]).any():
        return False
    spans = header.maxs - header.mins
    return bool(spans[:2].max() < min(1, spans[2] / 10))


def _declared_units(name: str, header: Any) -> tuple[float | None, float | None]:
    records = [*header.vlrs, *(header.evlrs or ())]
    keys = {k.id: k.value_offset for each in records for k in getattr(each, "geo_keys", ())}
    has_wkt = any(
        isinstance(each, laspy.vlrs.known.WktCoordinateSystemVlr) and each.string
        for each in records
    )
    system, kind = header.parse_crs(), keys.get(_MODEL_TYPE)
    is_projected = kind == _PROJECTED or keys.get(_PROJECTION) == _USER_DEFINED
    if system and system.is_geographic and not has_wkt and is_projected:
        system = None  # The datum of a projection that has no code.
    if system.is_geographic if system else kind == _GEOGRAPHIC:
        raise _unprojected(name, "is in degrees")
    if system.is_geocentric if system else kind == _GEOCENTRIC:
        raise _unprojected(name, "is in earth-centred coordinates")

    by_system, by_keys = _axis_units(name, system), _key_units(name, keys)
    first, second = (by_system, by_keys) if has_wkt else (by_keys, by_system)
    horizontal, vertical = first[0] or second[0], first[1] or second[1]
    for key, unit in ((_HORIZONTAL_UNIT, horizontal), (_VERTICAL_UNIT, vertical)):
        if unit is None and keys.get(key) == _USER_DEFINED:
            raise SystemExit(f"{name} defines a unit of its own. Name it with --unit.")
    return horizontal, vertical


def _axis_units(name: str, system: Any) -> tuple[float | None, float | None]:
    units = {a.direction: a.unit_conversion_factor for a in system.axis_info} if system else {}
    if "down" in units:
        raise SystemExit(
            f"{name} declares depths, and the model needs heights. Convert it first, or give its "
            "--unit if its z does point up."
        )
    vertical = units.pop("up", None)
    return next(iter(units.values()), None), vertical


def _key_units(name: str, keys: dict[int, int]) -> tuple[float | None, float | None]:
    lengths = pyproj.database.get_units_map("EPSG", "linear").values()
    by_code = {int(unit.code): unit.conv_factor for unit in lengths}
    horizontal, vertical = (by_code.get(keys.get(k, 0)) for k in (_HORIZONTAL_UNIT, _VERTICAL_UNIT))
    # GeoTIFF 1.0 has vertical codes of its own too, which name no unit.
    code = str(keys.get(_VERTICAL_SYSTEM))
    if code in pyproj.get_codes("EPSG", "VERTICAL_CRS", allow_deprecated=True):
        of_system = _axis_units(name, pyproj.CRS.from_epsg(code))[1]
        vertical = vertical or of_system
    return horizontal, vertical


def _mercator_stretch(header: Any) -> float:
    """How much longer the map is than the ground. Web Mercator doubles lengths at 60 degrees."""
    system = header.parse_crs()
    if not (system and system.is_projected):
        return 1.0
    try:
        projection = pyproj.Proj(system)
    except pyproj.exceptions.ProjError:  # A method that PROJ lacks, so not Mercator's.
        return 1.0
    if projection.name not in ("merc", "webmerc"):
        return 1.0
    x, y, _ = (header.mins + header.maxs) / 2
    longitude, latitude = projection(x, y, inverse=True)
    return projection.get_factors(longitude, latitude).parallel_scale


def _unprojected(name: str, problem: str) -> SystemExit:
    return SystemExit(
        f"{name} {problem}, and the model needs lengths along a map. Project it first, to its UTM "
        "zone for example, with PDAL's filters.reprojection or LAStools' las2las."
    )
