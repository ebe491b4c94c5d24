"""What the module trees of both versions of TRELLIS are made from."""

import os
from collections.abc import Collection, Sequence
from typing import Any

import sparse3d

from ._importer import Modules, union


def natives(*names: str) -> dict[str, Any]:
    return {name: getattr(sparse3d, name) for name in names}


def chosen(variables: Sequence[str], choices: Collection[str], default: str) -> str:
    """The first of these environment variables that is set, if it holds one of the choices."""
    value = next((os.environ[name] for name in variables if name in os.environ), default)
    return value if value in choices else default


def attention_setting() -> str:
    variables = "SPARSE_ATTN_BACKEND", "ATTN_BACKEND"
    return chosen(variables, ("xformers", "flash_attn_3"), "flash_attn")


def common_modules() -> Modules:
    """The submodules that both versions of TRELLIS share."""
    return {
        "linear": natives("SparseLinear"),
        "nonlinearity": natives("SparseReLU", "SparseSiLU", "SparseGELU", "SparseActivation"),
        "norm": natives(
            "SparseGroupNorm", "SparseLayerNorm", "SparseGroupNorm32", "SparseLayerNorm32"
        ),
        "attention.full_attn": natives("sparse_scaled_dot_product_attention"),
    }


def with_packages(leaves: Modules) -> Modules:
    """Each package offers its submodules' names, but the top one not those of `transformer`."""
    packages = {
        package: union(
            contents for name, contents in leaves.items() if name.split(".")[0] == package
        )
        for package in {name.split(".")[0] for name in leaves}
    }
    top = union(contents for name, contents in packages.items() if name != "transformer")
    return leaves | packages | {"": top}
