"""The same weights give the same sites, outputs and gradients in both frameworks."""

import importlib
import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.frontends import backends_for_both, mlx_name
from support.oracle import line, random_sites

LAYERS = [
    ("SparseConv3d", (3, 3, 3), {}),
    ("SparseConv3d", (3, 6, (2, 3, 1)), {"stride": 2, "bias": False, "groups": 3}),
    ("SparseInverseConv3d", (3, 4, 2), {"dilation": 2}),
    ("SparseConv3d", (3, 3, 3, 2), {"groups": 3, "site_rule": "minkowski"}),
    ("SparseConvTranspose3d", (3, 2, 2, 2), {}),
    ("SparseMaxPool3d", (3, 2), {}),
    ("SparseAvgPool3d", (3, 1, None), {}),
    ("SparseDownsample", (2,), {}),
    ("SparseSpatial2Channel", (), {}),
    ("SparseLinear", (3, 5), {}),
    ("SparseReLU", (), {}),
    ("SparseSiLU", (), {}),
    ("SparseGELU", (), {}),
    ("SparseGELU", ("tanh",), {}),
    ("SparseBatchNorm", (3,), {}),
    ("SparseBatchNorm", (3,), {"momentum": None, "eps": 0.1}),
    ("SparseBatchNorm", (3,), {"track_running_stats": False}),
    ("SparseBatchNorm", (3,), {"affine": False}),
]


def run(fe, layer, feats, coords, training):
    """The layer's output sites and features, its gradients, and its state afterwards."""
    x = fe.sparse(feats, coords)
    layer.train(training)

    def loss(feats):
        y = layer(x.replace(feats)).feats
        return (y * fe.array(np.cos(np.arange(np.prod(y.shape))).reshape(y.shape), "float32")).sum()

    y = layer(x)
    results = {
        "feats": fe.numpy(y.feats),
        "input": fe.numpy(fe.vjp(loss, [x.feats], fe.array(1, "float32"))[1][0]),
    }
    if any("weight" in key for key in fe.state(layer)):
        results |= {
            f"grad {k}": v for k, v in fe.parameter_grads(layer, lambda: loss(x.feats)).items()
        }
    return fe.numpy(y.coords), results | fe.state(layer)


@pytest.mark.parametrize("rows", [0, 1, 120])
@pytest.mark.parametrize(("name", "arguments", "options"), LAYERS)
@backends_for_both
def test_layers_agree(both, backend, name, arguments, options, rows):
    (pt, ml), rng = both, np.random.default_rng(0)
    pt.xp.manual_seed(0)
    layers = [getattr(fe, name)(*arguments, **options) for fe in both]
    ml.load(layers[1], pt.state(layers[0]))
    feats, coords = rng.standard_normal((rows, 3)), random_sites(rng, rows)
    feats[1:2] = 0
    for training in (True, False):
        (coords_pt, expected), (coords_ml, actual) = (
            run(fe, layer, feats, coords, training) for fe, layer in zip(both, layers, strict=True)
        )
        assert_array_equal(coords_ml, coords_pt)
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            assert_allclose(actual[key], value, rtol=1e-5, atol=1e-5, equal_nan=False, err_msg=key)


# It is built on torch.export.
PYTORCH_ONLY = {"export_onnx"}
# Arguments that only one front end has, or whose defaults differ.
EXCEPTIONS = {
    "SparseLinear": {"device", "dtype"},
    "SparseTensor": {"_scale", "_spatial_cache", "_structure"},
    "sparse_cat": {"dim"},
    "apply_in_tiles": {"distributed"},
}


def parameters_of(function, skipped=()):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in parameters if p.name not in skipped]


@pytest.mark.parametrize("submodule", ["", ".transformer"])
def test_public_names_and_arguments_match(both, submodule):
    pt, ml = (importlib.import_module(fe.api.__name__ + submodule) for fe in both)
    names = set(pt.__all__) - PYTORCH_ONLY
    assert sorted(map(mlx_name, names)) == sorted(ml.__all__)
    for name in names - {"__version__", "BackendWarning"}:
        theirs, ours, skipped = (
            getattr(pt, name),
            getattr(ml, mlx_name(name)),
            EXCEPTIONS.get(name, ()),
        )
        assert parameters_of(ours, skipped) == parameters_of(theirs, skipped), name
        if hasattr(theirs, "forward") and name != "SparseModule":
            call = ours.forward if hasattr(ours, "forward") else ours.__call__
            assert parameters_of(call) == parameters_of(theirs.forward), name


@pytest.mark.parametrize(
    ("name", "shape", "fan"),
    [("SparseConv3d", (50, 3, 2, 1, 8), 8 * 6), ("SparseInverseConv3d", (8, 3, 2, 1, 50), 50 * 6)],
)
def test_initial_parameters(fe, name, shape, fan):
    state = fe.state(getattr(fe, name)(8, 50, (3, 2, 1)))
    assert {key: value.shape for key, value in state.items()} == {"weight": shape, "bias": (50,)}
    for value in state.values():
        assert 0.5 < abs(value).max() * fan**0.5 <= 1 + 1e-6


@pytest.mark.parametrize("rows", [0, 1])
def test_batch_norm_keeps_its_statistics_under_two_rows(fe, rows):
    norm = fe.SparseBatchNorm(1)
    y = norm(fe.sparse([5] * rows, line(*range(rows))))
    assert fe.list(y) == pytest.approx([5] * rows, 1e-4)
    assert {key: value.sum() for key, value in fe.state(norm).items()} == {
        "bn.weight": 1,
        "bn.bias": 0,
        "bn.running_mean": 0,
        "bn.running_var": 1,
        "bn.num_batches_tracked": 0,
    }


def test_linear_and_activation_wrappers(fe):
    base = fe.xp.nn.Linear if fe.name == "torch" else fe.nn.Linear
    assert isinstance(fe.SparseLinear(1, 1), base)
    assert fe.list(fe.SparseActivation(fe.xp.abs)(fe.sparse([-2], line(0)))) == [2]
