"""torch_scatter 2.1 in PyTorch's own operations, so on any device.

Like the originals, the functions compile with `torch.jit.script`, which limits the Python in them.
"""

from types import ModuleType
from typing import Any

from .._importer import Modules, named, under
from . import composite, groups, scatter, segments


def modules() -> Modules:
    softmax = named(composite.scatter_softmax, composite.scatter_log_softmax)
    families = {
        "scatter": _exported(scatter),
        "segment_coo": _exported(segments, "_coo"),
        "segment_csr": _exported(segments, "_csr"),
        "composite": _exported(composite),
    }
    functions = {name: each for family in families.values() for name, each in family.items()}
    tables = {
        "": functions | {"__version__": "2.1.2", "__all__": list(functions)},
        "composite.softmax": softmax,
        "composite.logsumexp": named(composite.scatter_logsumexp),
        "composite.std": named(composite.scatter_std),
        "utils": named(groups.broadcast),
    }
    return under("torch_scatter", tables | families)


def _exported(module: ModuleType, ending: str = "") -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__ if name.endswith(ending)}
