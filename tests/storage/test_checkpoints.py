"""Models and tensors in safetensors files, within and between the frameworks."""

import json
import os
from fractions import Fraction
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from sparse3d_shared import use_backend
from support.adapting import assert_same_state, container, function, random_coords
from support.frontends import front_end
from support.processes import ROOT

NAMES = "save_weights", "load_weights", "save_tensor", "load_tensor", "read_metadata"
STORED = ROOT / "tests" / "stored"
DTYPES = ["float32", "bfloat16", "float16", "float64"]


def files(fe):
    return SimpleNamespace(**{name: function(fe, "checkpoint", name) for name in NAMES})


@pytest.fixture(params=["torch to torch", "torch to mlx", "mlx to torch", "mlx to mlx"])
def route(request):
    return [front_end(name) for name in request.param.split(" to ")]


def network(fe, dtype="float32", width=3):
    model = container(
        fe,
        down=fe.SparseConv3d(2, width, 2, 2),
        norm=fe.SparseBatchNorm(width),
        up=fe.SparseInverseConv3d(width, 4, 2, 2, bias=False),
    )
    (model.to if fe.name == "torch" else model.set_dtype)(getattr(fe.xp, dtype))
    return model


def run(fe, model, dtype="float32"):
    x = fe.sparse(
        np.random.default_rng(0).normal(size=(40, 2)), random_coords(0, 40, (5, 5, 5)), dtype=dtype
    )
    with use_backend("portable"):  # Files are under test, so no kernel need be compiled.
        return fe.numpy(model.up(model.norm(model.down(x))).feats)


def rewrite(path, metadata=None, **arrays):
    with safetensors.safe_open(path, "np") as file:
        header = file.metadata()
    stored = {key: array.copy() for key, array in safetensors.numpy.load_file(path).items()}
    safetensors.numpy.save_file(stored | arrays, path, header | (metadata or {}))


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_and_statistics_travel_exactly(route, dtype, tmp_path):
    (saver, loader), path = route, tmp_path / "model"
    source, target = network(saver, dtype), network(loader, dtype)
    run(saver, source, dtype)
    files(saver).save_weights(source, path, {"width": "3", "note": "é"})
    assert files(loader).read_metadata(path) == {"width": "3", "note": "é"}
    files(loader).load_weights(target, path)
    assert_same_state(loader.state(target), saver.state(source))
    assert loader.state(target)["norm.bn.num_batches_tracked"] == 1
    assert loader.dtype_name(target.norm.bn.running_var) == dtype
    assert os.listdir(tmp_path) == ["model"]
    if dtype == "float32":
        source.eval(), target.eval()
        np.testing.assert_allclose(run(loader, target), run(saver, source), atol=1e-6)


def test_the_model_keeps_its_dtype(fe, tmp_path):
    source, target = network(fe, "bfloat16"), network(fe)
    files(fe).save_weights(source, tmp_path / "model")
    files(fe).load_weights(target, tmp_path / "model")
    assert fe.dtype_name(target.up.weight) == "float32"
    assert_same_state(fe.state(target), fe.state(source))


def test_modules_are_told_the_version_of_their_state(tmp_path):
    fe, versions = front_end("torch"), []
    model = network(fe)
    model.norm.bn.register_load_state_dict_pre_hook(
        lambda module, state, prefix, metadata, *rest: versions.append(metadata.get("version"))
    )
    files(fe).save_weights(model, tmp_path / "model")
    files(fe).load_weights(model, tmp_path / "model")
    assert versions == [model.norm.bn._version]


def test_tied_and_transposed_weights(fe, tmp_path):
    def build():
        model = container(fe, a=fe.SparseLinear(2, 3), b=fe.SparseLinear(2, 3))
        weight = fe.array(np.random.normal(size=(2, 3)), "float32").T
        model.a.weight = model.b.weight = (
            fe.xp.nn.Parameter(weight) if fe.name == "torch" else weight
        )
        return model

    source, target = build(), build()
    files(fe).save_weights(source, tmp_path / "model")
    files(fe).load_weights(target, tmp_path / "model")
    assert_same_state(fe.state(target), fe.state(source))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [0, 30])
def test_sparse_tensors_keep_their_link(route, dtype, rows, tmp_path):
    (saver, loader), path = route, tmp_path / "x"
    coords = random_coords(1, rows, (6, 6, 6))
    fine = saver.sparse(np.arange(rows) / 7, coords, (4,), spatial_shape=(6, 8, 6), dtype=dtype)
    ones = saver.array(np.ones((1, 2, 2, 2, 1)), dtype)
    x = saver.sparse_conv3d(fine, ones, stride=2, indice_key=("down", 1))
    x.register_spatial_cache("anything", object())
    files(saver).save_tensor(x, path, {"scan": "7"})
    y = files(loader).load_tensor(path)
    assert files(loader).read_metadata(path) == {"scan": "7"}
    assert type(y) is loader.SparseTensor and loader.dtype_name(y.feats) == dtype
    assert loader.list(y) == saver.list(x) and loader.list(y.coords) == saver.list(x.coords)
    assert (len(y), tuple(y.spatial_shape), y._scale) == (4, (3, 4, 3), (Fraction(2),) * 3)
    assert y.get_spatial_cache() == {}
    ones = loader.array(np.ones((1, 2, 2, 2, 1)), dtype)
    restored = loader.sparse_inverse_conv3d(y, ones, stride=2, indice_key=("down", 1))
    assert loader.numpy(restored.coords).tolist() == coords.tolist()


def test_varlen_tensors(route, tmp_path):
    (saver, loader), layout = route, [slice(0, 1), slice(1, 1), slice(1, 3)]
    files(saver).save_tensor(
        saver.VarLenTensor(saver.array([True, False, True]), layout), tmp_path / "x"
    )
    y = files(loader).load_tensor(tmp_path / "x")
    assert (type(y), y.layout, loader.list(y)) == (loader.VarLenTensor, layout, [True, False, True])


@given(kept=st.floats(0, 1, exclude_max=True))
def test_a_truncated_file_changes_nothing(fe, tmp_path, kept):
    path, model = tmp_path / "model", network(fe)
    files(fe).save_weights(network(fe), path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    before = fe.state(model)
    with pytest.raises(ValueError, match="truncated"):
        files(fe).load_weights(model, path)
    assert_same_state(fe.state(model), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"up.weight": np.ones((3, 2, 2, 2, 5), "f")}, r"up.weight: has shape \(3, 2, 2, 2, 5\)"),
        ({"up.weight": np.ones((3, 2, 2, 2, 4), "i")}, "up.weight: holds integers"),
        ({"up.bias": np.ones(4, "f")}, "up.bias: not in the model"),
        ({"metadata": {"sparse3d.format": "2"}}, "format 2.*Upgrade"),
        ({"metadata": {"sparse3d.kind": "sparse tensor"}}, "holds 'sparse tensor'"),
    ],
)
def test_a_mismatched_file_changes_nothing(fe, tmp_path, change, message):
    path, model = tmp_path / "model", network(fe)
    files(fe).save_weights(network(fe), path)
    rewrite(path, **change)
    before = fe.state(model)
    with pytest.raises(ValueError, match=message):
        files(fe).load_weights(model, path)
    assert_same_state(fe.state(model), before)


def test_other_files_are_named_for_what_they_are(fe, tmp_path):
    path, load = tmp_path / "file", partial(files(fe).load_weights, network(fe))
    with pytest.raises(FileNotFoundError):
        load(path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        load(STORED / "format1.pt")
    safetensors.numpy.save_file({"a": np.ones(1)}, path)
    with pytest.raises(ValueError, match="no sparse3d format version"):
        load(path)
    files(fe).save_weights(container(fe, down=network(fe).down), path)
    with pytest.raises(ValueError, match="up.weight: not in the file"):
        load(path)
    with pytest.raises(ValueError, match="holds 'weights'"):
        files(fe).load_tensor(path)


@pytest.mark.parametrize(
    "change",
    [
        {"feats": np.ones((3, 1), "f")},
        {"sites.coords": np.ones((1, 4), "f")},
        {"sites.coords": np.full((1, 4), 5, "i")},
        {"metadata": {"sparse3d.structure": json.dumps({"format": 1})}},
    ],
)
def test_an_inconsistent_tensor_is_refused(fe, tmp_path, change):
    files(fe).save_tensor(fe.sparse([1], [[0, 0, 0, 0]]), tmp_path / "x")
    rewrite(tmp_path / "x", **change)
    with pytest.raises(ValueError, match="valid tensor"):
        files(fe).load_tensor(tmp_path / "x")


def test_a_failed_save_keeps_the_old_file(fe, tmp_path, monkeypatch):
    path, save = tmp_path / "model", files(fe).save_weights
    save(network(fe), path)
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    before = path.read_bytes()
    with pytest.raises(TypeError, match="strings to strings"):
        save(network(fe), path, {"epoch": 3})
    with pytest.raises(ValueError, match="must not start"):
        save(network(fe), path, {"sparse3d.format": "7"})
    with pytest.raises(TypeError, match="model must be"):
        save(path, network(fe))

    def full_disk(descriptor):
        raise OSError("No space left")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save(network(fe), path)
    assert path.read_bytes() == before and sorted(os.listdir(tmp_path)) == ["model", "plain"]


def test_format_1_still_opens(fe):
    model = container(fe, conv=fe.SparseConv3d(1, 2, (3, 1, 1)), norm=fe.SparseBatchNorm(2))
    path = STORED / "weights1.safetensors"
    files(fe).load_weights(model, path)
    assert files(fe).read_metadata(path) == {"epoch": "3"}
    assert fe.list(model.conv.weight) == [1, 2, 3, 4, 5, 6]
    assert fe.list(model.norm.bn.running_mean) == [0.5, -0.25]

    x = files(fe).load_tensor(STORED / "tensor1.safetensors")
    assert (fe.list(x), len(x), tuple(x.spatial_shape)) == ([3, 4], 2, (3, 3, 3))
    x = x.to(fe.device) if fe.name == "torch" else x
    fine = fe.ones_layer("SparseInverseConv3d", 2, stride=2, indice_key="down")(x)
    assert fe.list(fine.coords[:, 1]) == [4, 0, 1] and fe.list(fine) == [4, 3, 3]
