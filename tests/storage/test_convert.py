"""Other libraries' weights in native layers."""

import itertools
import json
import warnings

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.networks import ADAPTER
from sparse3d.convert import load_foreign_weights
from support.adapting import assert_same_state, by_coordinate, container, function
from support.processes import ROOT
from support.spconv_cases import case_input, real_results

GOLDEN = ROOT / "tests" / "golden"
MINKOWSKI = json.loads((GOLDEN / "minkowski.json").read_text())
FLOORING = {"site_rule": "minkowski"}


@pytest.fixture
def load(fe):
    return function(fe, "convert", "load_foreign_weights")


def assert_same_rows(fe, out, coords, feats):
    ours, theirs = (
        by_coordinate(fe.numpy(out.coords), fe.numpy(out.feats)),
        by_coordinate(coords, feats),
    )
    np.testing.assert_array_equal(ours[0], theirs[0])
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-4)


@pytest.mark.parametrize("case", MINKOWSKI)
def test_minkowski_weights_give_its_outputs(fe, load, case):
    arrays = safetensors.numpy.load_file(GOLDEN / "minkowski.safetensors")
    options = {key: value for key, value in MINKOWSKI[case]["kwargs"].items() if key != "dimension"}
    state = {name: arrays[f"{case}/state/{name}"] for name in ("kernel", "bias")}
    strides = np.array([1, *[options.get("stride", 1)] * 3])
    feats, coords, out_coords = (
        arrays[f"{case}/{n}"] for n in ("feats", "in_coords", "out_coords")
    )
    if "Transpose" in MINKOWSKI[case]["layer"]:
        layer = fe.SparseInverseConv3d(**options)
        fine = fe.sparse(np.ones(len(arrays["coords"])), arrays["coords"])
        coarse = fe.ones_layer("SparseConv3d", 2, stride=2)(fine)
        x = coarse.replace(fe.array(by_coordinate(coords, feats)[1]))
    else:
        layer, x = fe.SparseConv3d(**options, site_rule="minkowski"), fe.sparse(feats, coords)
        out_coords = out_coords // strides
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        report = load(layer, state, "minkowski")
    assert report.placed == {"kernel": "weight", "bias": "bias"}
    assert_same_rows(fe, layer(x), out_coords, arrays[f"{case}/out_feats"])


SPCONV_TWINS = {
    "1x1": lambda fe: fe.SparseConv3d(3, 5, 1),
    "1x1 square": lambda fe: fe.SparseConv3d(3, 3, 1),
    "1x1 strided": lambda fe: fe.SparseConv3d(3, 5, 1, 2),
    "1x1 transposed": lambda fe: fe.SparseConvTranspose3d(3, 5, 1),
    "1x1 inverse": lambda fe: fe.SparseInverseConv3d(3, 5, 1),
    "pool and inverse": lambda fe: fe.SparseSequential(
        fe.SparseActivation(fe.xp.sigmoid),
        fe.SparseMaxPool3d(2),
        fe.SparseInverseConv3d(3, 2, 2, 2),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPCONV_TWINS)
def test_spconv_weights_give_its_outputs(fe, load, name):
    real, model = real_results()["own weights"][name], SPCONV_TWINS[name](fe)
    load(model, real["state"], "spconv2.3")
    x = case_input(ADAPTER, 3)
    x = fe.sparse(x.features.numpy(), x.indices.numpy(), spatial_shape=x.spatial_shape)
    assert_same_rows(fe, model(x), *(part.numpy() for part in real["rows"]))


def stored_as(source, weight):
    """A (C_out, *kernel, C_in) weight in a source's layout, tap by tap."""
    kernel = weight.shape[1:-1]
    taps = list(itertools.product(*map(range, kernel)))
    if source == "minkowski" or (source == "torchsparse" and len(taps) % 2):
        taps.sort(key=lambda tap: tap[::-1])
    matrices = np.stack([np.moveaxis(weight, 0, -1)[tap] for tap in taps])
    if "spconv" not in source:
        return {"kernel": matrices}
    old = matrices.reshape(*kernel, *matrices.shape[1:])
    return {
        "weight": {"spconv1": old, "spconv2.1-native": old.swapaxes(-2, -1)}.get(source, weight)
    }


@pytest.mark.filterwarnings("ignore:These layers")
@given(
    st.sampled_from(["spconv1", "spconv2.1-native", "spconv2.2", "minkowski", "torchsparse"]),
    st.sampled_from(["SparseConv3d", "SparseInverseConv3d", "SparseConvTranspose3d"]),
    st.tuples(st.integers(2, 3), st.integers(1, 3), st.integers(2, 3)),
    st.integers(2, 3),
)
def test_each_layout(fe, load, source, kind, kernel, width):
    weight = np.random.default_rng(0).normal(size=(width, *kernel, 3)).astype(np.float32)
    layer = getattr(fe, kind)(3, width, kernel, 2, bias=False)
    load(layer, stored_as(source, weight), source)
    expected = weight if kind == "SparseConv3d" else weight.swapaxes(0, 4)
    np.testing.assert_array_equal(fe.numpy(layer.weight), expected)


@pytest.mark.parametrize(
    ("source", "key", "shape"),
    [
        ("spconv1", "weight", (1, 1, 1, 2, 3)),
        ("spconv2.1", "weight", (1, 1, 1, 3, 2)),
        ("spconv2.1", "weight", (3, 1, 1, 1, 2)),
        ("torchsparse", "kernel", (2, 3)),
    ],
)
def test_a_1x1_buffer_is_inputs_by_outputs(fe, load, source, key, shape):
    layer = fe.SparseConv3d(2, 3, 1, bias=False)
    load(layer, {key: torch.arange(6).bfloat16().reshape(shape)}, source)
    assert fe.list(layer(fe.sparse([[1, 10]], [0, 0, 0, 0]))) == [30, 41, 52]


def test_an_ambiguous_layout_is_never_guessed(fe, load):
    rng = np.random.default_rng(0)
    a, b, c = (rng.normal(size=(n, 3, 3, 3, 2)).astype(np.float32) for n in (3, 4, 4))
    model = container(
        fe,
        **{
            n: fe.SparseConv3d(2, len(w), 3, bias=False)
            for n, w in zip("abc", (a, b, c), strict=True)
        },
    )
    state = {"a.weight": a, "b.weight": b, "c.weight": stored_as("spconv2.1-native", c)["weight"]}
    before = fe.state(model)
    report = load(model, state, "spconv2.1", strict=False)
    assert "fits both layouts" in report.unplaced["a.weight"] and report.missing == ["a.weight"]
    assert_same_state(fe.state(model), before | {"b.weight": b, "c.weight": c})


def test_a_whole_state_dict_and_its_report(fe, load):
    model = container(
        fe,
        stem=fe.SparseConv3d(2, 3, 1),
        norm=fe.SparseBatchNorm(3),
        head=fe.SparseLinear(3, 1),
        grouped=fe.SparseConv3d(2, 2, 1, bias=False, groups=2),
    )
    norm = torch.nn.BatchNorm1d(3)
    norm(torch.randn(5, 3))
    state = {f"net.norm.{key}": value for key, value in norm.state_dict().items()} | {
        "net.stem.kernel": fe.array(np.ones((2, 3)), "bfloat16"),
        "net.stem.bias": np.ones((1, 4), "f"),
        "net.head.linear.weight": np.float64([[1, 2, 3]]),
        "net.head.linear.bias": np.ones(1, "f"),
        "net.head.bias": np.ones(1, "f"),
        "net.grouped.kernel": np.ones((2, 2), "f"),
        "net.extra": np.ones(1, "f"),
    }
    options, before = {"rename": lambda key: key.removeprefix("net.")}, fe.state(model)
    unplaced = {
        "net.stem.bias": "has shape (1, 4)",
        "net.head.linear.bias": "both lead to head.bias",
        "net.head.bias": "both lead to head.bias",
        "net.grouped.kernel": "2 groups",
        "net.extra": "not in the model",
    }
    with pytest.raises(ValueError, match="unchanged") as error:
        load(model, state, "torchsparse", **options)
    assert all(f"{key}: " in str(error.value) for key in unplaced)
    assert_same_state(fe.state(model), before)

    report = load(model, state, "torchsparse", strict=False, **options)
    assert report.unplaced.keys() == unplaced.keys() == state.keys() - report.placed.keys()
    assert all(reason in report.unplaced[key] for key, reason in unplaced.items())
    assert sorted(report.missing) == ["grouped.weight", "head.bias", "stem.bias"]
    assert fe.list(model.norm.bn.running_var) == norm.running_var.tolist()
    assert fe.list(model.head.weight) == [1, 2, 3] and fe.list(model.stem.weight) == [1] * 6


def test_dense_convolutions_beside_sparse_ones(fe, load):
    nn = fe.xp.nn if fe.name == "torch" else fe.nn
    layers = torch.nn.Conv2d(3, 3, 3), torch.nn.ConvTranspose2d(3, 3, 3)
    model = container(fe, a=nn.Conv2d(3, 3, 3), b=nn.ConvTranspose2d(3, 3, 3))
    load(model, torch.nn.ModuleDict(zip("ab", layers, strict=True)).state_dict(), "spconv2.3")
    image, axes = torch.randn(1, 3, 4, 5), (0, 1, 2, 3) if fe.name == "torch" else (0, 2, 3, 1)
    expected = layers[1](layers[0](image)).detach().permute(axes)
    image = image.permute(axes)  # The dense layers are on the host, whatever the device under test.
    actual = model.b(model.a(image if fe.name == "torch" else fe.array(image.numpy())))
    np.testing.assert_allclose(fe.numpy(actual), expected.numpy(), atol=1e-5)


@pytest.mark.parametrize(
    ("source", "geometry", "remedy"),
    [
        ("minkowski", (3, 2), "site_rule='minkowski'"),
        ("minkowski", (2, 1), "site_rule='minkowski'"),
        ("torchsparse", (2, 1), "site_rule='minkowski'"),
        ("torchsparse", (3, 1, 2), "dilation=1"),
    ],
)
def test_other_geometry_is_pointed_out(fe, load, source, geometry, remedy):
    layer = fe.SparseConv3d(1, 1, *geometry, bias=False)
    with pytest.warns(UserWarning, match=remedy):
        load(layer, {"kernel": np.ones((geometry[0] ** 3, 1, 1), "f")}, source)


@pytest.mark.parametrize(
    ("source", "name", "geometry", "options", "remedy"),
    [
        ("minkowski", "SparseConvTranspose3d", (4, 2), {}, r"padding=\(0, 0, 0\)"),
        ("minkowski", "SparseConvTranspose3d", (4, 2, 1, 0), {}, None),
        ("minkowski", "SparseConv3d", (2, 2, 2, 0), {}, "site_rule='minkowski'"),
        ("minkowski", "SparseConv3d", (4, 4, 1, 0), {}, None),
        ("minkowski", "SparseConv3d", (3, 2, 1, 0), FLOORING, "default padding"),
        ("minkowski", "SparseConv3d", (3, 2), FLOORING, None),
        ("minkowski", "SparseConv3d", (3, 1, 1, 1), {}, "site_rule='minkowski'"),
        ("torchsparse", "SparseConv3d", (3, 2), FLOORING, "site_rule='covering'"),
        ("torchsparse", "SparseConv3d", (3, 2, 1, 1), {}, None),
        ("torchsparse", "SparseConv3d", ((3, 2, 1), 1), FLOORING, "padding=0"),
        ("torchsparse", "SparseConv3d", ((3, 2, 1), 1, 1, 0), FLOORING, None),
    ],
)
def test_a_warning_comes_exactly_when_sites_or_padding_differ(
    fe, load, source, name, geometry, options, remedy
):
    layer = getattr(fe, name)(1, 1, *geometry, bias=False, **options)
    strict = warnings.catch_warnings()
    with strict if remedy is None else pytest.warns(UserWarning, match=remedy):
        warnings.simplefilter("always" if remedy else "error")
        load(layer, {"kernel": np.ones((np.prod(layer.kernel_size), 1, 1), "f")}, source)


def test_bad_arguments(fe, load):
    layer = fe.SparseConv3d(1, 2, 3, bias=False)
    with pytest.raises(ValueError, match="source must be one of"):
        load(layer, {}, "spconv")
    with pytest.raises(TypeError, match="state_dict must be"):
        load(layer, "weights.pth", "spconv1")
    with pytest.raises(ValueError, match="w: is a str"):
        load(layer, {"w": "text"}, "spconv1", rename={"w": "weight"})
    with pytest.raises(ValueError, match=r"spconv1 stores this layer as \(3, 3, 3, 1, 2\)"):
        load(layer, {"weight": np.ones((2, 3, 3, 3, 1), "f")}, "spconv1")


def test_the_spconv_adapter_is_no_target():
    state = {"weight": torch.ones(3, 3, 3, 3, 3)}
    with pytest.raises(ValueError, match="keeps spconv's own layout"):
        load_foreign_weights(ADAPTER.SubMConv3d(3, 3, 3, bias=False), state, "spconv1")


@pytest.mark.filterwarnings("ignore:These layers")
@pytest.mark.parametrize("kernel", [(3,), (2, 3), (3, 2, 1, 2)])
def test_layouts_in_other_axes(fe, load, kernel):
    weight = np.random.default_rng(0).normal(size=(5, *kernel, 4)).astype(np.float32)
    for source in ("spconv1", "spconv2.1-native", "spconv2.2", "minkowski"):
        layer = getattr(fe, f"SparseConv{len(kernel)}d")(4, 5, kernel, bias=False)
        load(layer, stored_as(source, weight), source)
        np.testing.assert_array_equal(fe.numpy(layer.weight), weight)
    with pytest.raises(ValueError, match="torchsparse's are 3D"):
        load(layer, stored_as("torchsparse", weight), "torchsparse")
    cross = fe.SparseConv2d(4, 5, 3, bias=False, kernel_shape="cross")
    with pytest.raises(ValueError, match="cross-shaped"):
        load(cross, {"kernel": np.zeros((5, 4, 5), np.float32)}, "minkowski")
