"""A kernel's arguments, declared once: a `NamedTuple` whose fields have the types below, or `int`.

The launcher fills one in by name. The kernel gets one back from `jobs.unpack`, with flat arrays.
"""

from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

import numpy as np


class Scratch(NamedTuple):
    """An argument of `size` uninitialised elements for each worker, on cache lines of its own."""

    size: int
    dtype: Any


# The dtypes that differ between a kernel's variants, as places in a pair of `vectors.DTYPES`.
_STORED, _COMPUTE = range(2)

StoredArray = Annotated[np.ndarray, _STORED]
ComputeArray = Annotated[np.ndarray, _COMPUTE]
Int32Array = Annotated[np.ndarray, np.int32]
Int64Array = Annotated[np.ndarray, np.int64]
ComputeScratch = Annotated[Scratch, _COMPUTE]
Int32Scratch = Annotated[Scratch, np.int32]
Int64Scratch = Annotated[Scratch, np.int64]


def declared_fields(declaration: type, dtypes: list[Any]) -> list[tuple[type, Any]]:
    """Each field's kind (`int`, `np.ndarray` or `Scratch`) and dtype."""
    hints = get_type_hints(declaration, include_extras=True).values()
    fields = [(int, np.int64) if hint is int else get_args(hint) for hint in hints]
    return [(kind, dtypes[dtype] if isinstance(dtype, int) else dtype) for kind, dtype in fields]
