"""`flex_gemm`, which TRELLIS.2 also calls directly."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

import sparse3d

from .._importer import Modules, named, setter
from .._trellis_modules import natives


def sparse_submanifold_conv3d(
    feats: torch.Tensor,
    coords: torch.Tensor,
    shape: Sequence[int],
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    neighbor_cache: Any = None,
    dilation: Any = (1, 1, 1),
) -> tuple[torch.Tensor, Any]:
    """The output features, and a cache of maps that later calls use if their `coords` are equal."""
    if neighbor_cache is None:
        x = sparse3d.SparseTensor(feats, coords, shape)
    else:
        sparse3d.SparseTensor._check_instance("neighbor_cache", neighbor_cache)
        x = neighbor_cache.replace(feats, coords)
    out = sparse3d.sparse_conv3d(x, weight, bias, dilation=dilation).feats
    return out, x.replace(feats.new_empty(len(feats), 0))


def flex_gemm_modules() -> Modules:
    spconv, algorithms = "flex_gemm.ops.spconv", ["explicit_gemm"]
    for name in ("implicit_gemm", "masked_implicit_gemm"):
        algorithms += [name, f"{name}_splitk"]
    return {
        "flex_gemm": {},
        "flex_gemm.ops": {},
        "flex_gemm.ops.grid_sample": natives("grid_sample_3d"),
        spconv: named(sparse_submanifold_conv3d)
        | {
            "Algorithm": SimpleNamespace(**{name.upper(): name for name in algorithms}),
            "set_algorithm": setter(spconv, "ALGORITHM"),
            "set_hashmap_ratio": setter(spconv, "HASHMAP_RATIO"),
        },
    }
