"""Replaying the cases recorded from MinkowskiEngine and torchsparse, on whatever `import` finds."""

import functools
import importlib
import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

GOLDEN = Path(__file__).parents[1] / "golden"
TOLERANCE = 1e-4

# The modules that each library's cases have in scope.
_MODULES = {
    "minkowski": {"ME": "MinkowskiEngine"},
    "torchsparse": {
        "ts": "torchsparse",
        "spnn": "torchsparse.nn",
        "F": "torchsparse.nn.functional",
    },
}


@functools.cache
def recorded_cases(library):
    """The cases of "minkowski" or "torchsparse", by name. Each names its version in "library"."""
    return json.loads((GOLDEN / f"{library}_layers.json").read_text())["cases"]


@functools.cache
def _arrays(library):
    return load_file(GOLDEN / f"{library}_layers.safetensors")


def replay(library, name):
    """Run a case's lines, and compare every result that it lists with the recording."""
    case, stored = recorded_cases(library)[name], _arrays(library)

    def under(prefix):
        return {
            k.removeprefix(prefix): v.clone() for k, v in stored.items() if k.startswith(prefix)
        }

    def load(label, layer):
        layer.load_state_dict(under(f"{name}/state/{label}/"))
        return layer.eval()

    scope = {short: importlib.import_module(path) for short, path in _MODULES[library].items()}
    scope |= {"np": np, "torch": torch, "load": load} | under("input/")
    exec("\n".join(case["lines"]), scope)
    for result, kind in case["results"].items():
        for part, actual in _compared_parts(scope[result], kind).items():
            expected = stored[f"{name}/out/{result}{part}"]
            tolerance = TOLERANCE if expected.is_floating_point() else 0
            torch.testing.assert_close(
                {result + part: actual},
                {result + part: expected},
                rtol=tolerance,
                atol=tolerance,
                check_dtype=False,
            )


def _compared_parts(value, kind):
    """A "tensor" as it is, a sparse tensor's "rows" in order, or its "sites" in any order."""
    if kind == "tensor":
        return {"": torch.as_tensor(value).detach()}
    stride = value.tensor_stride if hasattr(value, "tensor_stride") else value.stride
    order = np.lexsort(value.C.numpy().T[::-1]) if kind == "sites" else np.arange(len(value.C))
    return {
        "/coords": value.C[order],
        "/feats": value.F.detach()[order],
        "/stride": torch.tensor(list(stride)),
    }
