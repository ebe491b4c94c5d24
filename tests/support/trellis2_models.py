"""TRELLIS.2's recorded models, written out as it publishes them, and the calls of its cases."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from safetensors.numpy import load_file, save_file

from sparse3d_mlx import MlxSparseTensor, trellis2
from support.processes import ROOT

GOLDEN = ROOT / "tests" / "golden" / "trellis2_models"
INDEX = json.loads(GOLDEN.with_suffix(".json").read_text())
ARRAYS = load_file(GOLDEN.with_suffix(".safetensors"))


def recorded_state(name):
    prefix = f"{name}/state/"
    return {key.removeprefix(prefix): a for key, a in ARRAYS.items() if key.startswith(prefix)}


def publish_model(stem, name, state=None, **args):
    config = INDEX["models"][name]
    Path(f"{stem}.json").write_text(json.dumps(config | {"args": config["args"] | args}))
    save_file(recorded_state(name) if state is None else state, f"{stem}.safetensors")
    return stem


def new_model(name, **args):
    config = INDEX["models"][name]
    return getattr(trellis2, f"Mlx{config['name']}")(**config["args"] | args)


def disturbed(model):
    """In eval mode, with no layer left at the zeros that it starts from."""

    def disturb(array):
        return array + (mx.random.normal(array.shape) * 0.3 * array[0].size ** -0.5).astype(
            array.dtype
        )

    mx.random.seed(0)
    return model.update(tree_map(disturb, model.parameters())).eval()


def array(key):
    return mx.array(ARRAYS[key])


def tensor(case, name="feats"):
    return MlxSparseTensor(array(f"{case}/{name}"), array(f"{case}/coords"))


def flow_inputs(case):
    x = array(f"{case}/x") if f"{case}/x" in ARRAYS else tensor(case)
    more = [tensor(case, "concat_cond")] if f"{case}/concat_cond" in ARRAYS else []
    return x, array(f"{case}/t"), array(f"{case}/cond"), *more


def values(x):
    return np.array(getattr(x, "feats", x).astype(mx.float32))


def assert_close(actual, expected, tolerance=1e-4):
    expected = ARRAYS[expected] if isinstance(expected, str) else values(expected)
    assert values(actual).shape == expected.shape
    np.testing.assert_allclose(values(actual), expected, rtol=0, atol=tolerance, equal_nan=False)


def relative_error(actual, expected):
    expected = ARRAYS[expected] if isinstance(expected, str) else values(expected)
    return np.linalg.norm(values(actual) - expected) / np.linalg.norm(expected)
