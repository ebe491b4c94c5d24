"""How soon each stated limit refuses, with little memory to spare. Linux only."""

import functools
import importlib
import importlib.util
import resource
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.measure import memory_status, print_header, print_row
from sparse3d_shared._backends.cpu import load_kernels

SPARE_BYTES = 256 << 20
# The front end's package, its classes' prefix, the array library, and how that makes an array.
FRONT_ENDS = {
    "torch": ("sparse3d", "", "torch", "as_tensor"),
    "mlx": ("sparse3d_mlx", "Mlx", "mlx.core", "array"),
}
# What the error must say, and the call that must raise it.
Case = tuple[str, Callable[[], Any]]


def cases(framework: str) -> dict[str, Case]:
    package, prefix, library, conversion = FRONT_ENDS[framework]
    xp = importlib.import_module(library)
    array = getattr(xp, conversion)
    sparse, var_len, conv, transposed = (
        getattr(importlib.import_module(package), prefix + name)
        for name in ("SparseTensor", "VarLenTensor", "SparseConv3d", "SparseConvTranspose3d")
    )

    def at(coords: Any) -> Any:
        return sparse(xp.ones((len(coords), 1)), array(np.array(coords, np.int64)))

    layer, line = conv(1, 1, 3), at(np.arange(600_000)[:, None] * [0, 0, 0, 1])
    far, origin = 2**21, [0, 0, 0, 0]
    found: dict[str, Case] = {
        "Coordinates over int32": ("int32", lambda: layer(at([[0, 2**31, 0, 0]]))),
        "Bounding-box volume": ("2^62", lambda: layer(at([origin, [0, far, far, far]]))),
        "Rows of a full box": ("2^31", lambda: sparse.full([0, 0, 0, far, 63, 63], (1, 1), 0.0)),
        "Rows of a layer's output": ("2^31", lambda: transposed(1, 1, 16, 16)(line)),
        "Samples": ("2^20", lambda: layer(at([[2**31 - 1, 0, 0, 0]]))),
        "Kernel taps": ("4096", lambda: conv(1, 1, 2**20)),
        "A dense grid": ("2^33", lambda: at([[0, 2048, 2048, 2048]]).to_dense()),
        "Padded samples": ("2^33", lambda: var_len(xp.ones((1, 8))).to_dense(2**31 - 1)),
    }
    if framework == "mlx":
        found["Dense cells in MLX"] = "2^31", lambda: at([[0, 2047, 1023, 1023]]).to_dense()
    else:  # No MLX array has so many rows.
        feats, coords = (xp.zeros(1, width).int().expand(2**31, width) for width in (1, 4))
        found["Rows of a tensor"] = "2^31", functools.partial(sparse, feats, coords)
    return found


def milliseconds_to_refuse(name: str, limit: str, call: Callable[[], Any]) -> float:
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (memory_status("VmSize") + SPARE_BYTES, before[1]))
    start = time.perf_counter()
    try:
        call()
    except ValueError as error:
        if limit in str(error):
            return (time.perf_counter() - start) * 1e3
        raise
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    raise SystemExit(f"Not refused: {name}.")


def main() -> None:
    load_kernels()  # Mapping Numba's libraries would use up the cap.
    columns = {name: cases(name) for name in FRONT_ENDS if importlib.util.find_spec(name)}
    print(f"In ms, with {SPARE_BYTES >> 20} MiB of address space to spare")
    print_header("Limit", *columns)
    for name in dict.fromkeys(name for column in columns.values() for name in column):
        found = (column.get(name) for column in columns.values())
        print_row(name, *(case and milliseconds_to_refuse(name, *case) for case in found))


if __name__ == "__main__":
    main()
