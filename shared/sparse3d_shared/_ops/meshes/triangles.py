"""A mesh's arrays, checked and on the host, and its edges."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from ..._core.checks import check_row_count
from ..._core.framework import Array, Framework
from ..._core.plan_ops import HOST
from ..clouds import Clouds

# This many lengths from the origin, float32's step is an eighth of a length.
_FLOAT32_REACH = 2**20


def check_triples(framework: Framework, name: str, array: Any, kind: str) -> None:
    """For an (N, 3) array of the framework or of NumPy, whose `kind` is "numbers" or "integers"."""
    owner = framework.owner(array)
    owner.check_array(name, array)
    if not (owner.is_integer(array) or (kind == "numbers" and owner.is_floating(array))):
        raise TypeError(f"{name} must hold {kind}, got {array.dtype}. Cast it.")
    if array.ndim != 2 or array.shape[1] != 3:
        remedy = {
            "faces": " Split polygons into triangles first.",
            "coords": " Pass one sample at a time, without its batch column.",
        }
        raise ValueError(
            f"{name} must have shape (N, 3), got {tuple(array.shape)}.{remedy.get(name, '')}"
        )
    check_row_count(name, array.shape[0])


def placed_like(framework: Framework, **arrays: Any) -> Array:
    """An array on the one device of those that are not NumPy's."""
    own = [each for each in arrays.items() if isinstance(each[1], framework.array_type)]
    for other in own[1:]:
        framework.check_same_device(*other, *own[0])
    return own[0][1] if own else framework.xp.zeros((0,))


def as_floats(framework: Framework, array: Any, like: Array) -> Array:
    """An argument as floats of the framework. Only its own float64 is not made float32."""
    if framework.owner(array) is not framework:
        return framework.from_plan(np.array(array, np.float32), like)
    if framework.is_floating(array):
        return framework.widened(array)
    return framework.astype(array, framework.xp.float32)


def warn_if_far_off(positions: Any, detail: Any) -> None:
    """For rows that float32 must tell apart to within `detail`, a length or one for each axis."""
    if (np.abs(positions) > _FLOAT32_REACH * detail).any():
        warnings.warn(
            f"This mesh lies {np.abs(positions).max():.3g} from the origin, where its float32 "
            f"vertices lose detail of size {np.min(detail):.3g}. Move it to the origin first.",
            stacklevel=2,
        )


def checked_mesh(framework: Framework, vertices: Any, faces: Any) -> tuple[np.ndarray, np.ndarray]:
    """Finite float64 vertices and int32 faces that name them. They may share the inputs' memory."""
    check_triples(framework, "vertices", vertices, "numbers")
    check_triples(framework, "faces", faces, "integers")
    points = Clouds.checked(framework, vertices, None).values(HOST, "vertices")
    corners = HOST.adopt(framework.owner(faces).to_plan(faces))
    if len(corners) and not 0 <= corners.min() <= corners.max() < len(points):
        row = int(np.argmax(((corners < 0) | (corners >= len(points))).any(1)))
        raise ValueError(
            f"faces must name rows of the {len(points)} vertices, counted from 0, but face {row} "
            f"is {corners[row].tolist()}. Drop such faces first."
        )
    return np.ascontiguousarray(points), np.ascontiguousarray(corners, np.int32)


class OddEdges(NamedTuple):
    """The edges that do not have two faces, as sorted rows (smaller vertex, larger vertex)."""

    boundary: np.ndarray  # With one face.
    crowded: np.ndarray  # With more than two; some are repeated.


def odd_edges(faces: np.ndarray) -> OddEdges:
    # Sentinels, one before the keys and two after, that equal no key and no other sentinel.
    padded = np.empty(faces.size + 3, np.int64)
    padded[0], padded[-2:] = -1, (-2, -3)
    keys = padded[1:-2]
    for start in range(0, len(faces), HOST.chunk_rows):
        some = faces[start : start + HOST.chunk_rows]
        following, chunk = some.take([1, 2, 0], 1), keys[3 * start :][: some.size]
        chunk[:] = np.minimum(some, following).ravel()
        chunk <<= 32
        chunk |= np.maximum(some, following).ravel()
    keys.sort()
    differs = padded[1:] != padded[:-1]
    masks = differs[:-2] & differs[1:-1], ~(differs[1:-1] | differs[2:])
    pairs = (np.stack(np.divmod(keys[mask], 1 << 32), 1) for mask in masks)
    # A face that names one vertex twice has no edge there.
    return OddEdges(*(ends[ends[:, 0] != ends[:, 1]] for ends in pairs))
