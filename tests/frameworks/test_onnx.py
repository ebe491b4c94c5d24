"""Exported files run in onnxruntime, on clouds that they were not exported with."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import sparse3d as s
from benchmarks.networks import ADAPTER as spconv
from sparse3d._compile.attributes import TRACES_SITES
from support.processes import run_python
from support.site_models import MODELS, WIDTH, Model, OnArrays, arrays_of, cloud, conv

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not TRACES_SITES, reason="Needs PyTorch 2.12")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def exported(model, example, folder):
    s.export_onnx(model, example, folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    return lambda feats, coords: session.run(
        None, {"feats": feats.numpy(), "coords": coords.numpy()}
    )


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(torch.from_numpy(ours), theirs.detach(), rtol=1e-5, atol=2e-5)


def warmed(model):
    """With statistics in its norms that are not the first ones."""
    model(s.SparseTensor(*cloud(60, 5)))
    return model


@pytest.mark.parametrize(
    "name", [name for name in MODELS if name != "unet"]
)  # That is in the docs.
def test_a_file_is_right_on_any_cloud(name, tmp_path):
    model = warmed(MODELS[name]())
    run = exported(model, s.SparseTensor(*cloud(40)), tmp_path)
    assert model.training
    model.eval()

    @settings(max_examples=25, deadline=None, derandomize=True)
    @given(
        rows=st.sampled_from([0, 1, 2, 17, 64, 127]),
        low=st.sampled_from([-3, 0, -(2**29), 2**29]),
        samples=st.sampled_from([(0,), (1,), (0, 1, 5)]),
        is_sorted=st.booleans(),
    )
    def check(rows, low, samples, is_sorted):
        feats, coords = cloud(rows, rows, samples=samples, low=low)
        coords = coords.unique(dim=0) if is_sorted and rows else coords
        assert_same(run(feats, coords), arrays_of(model(s.SparseTensor(feats, coords))))

    check()


def test_a_cloud_of_many_pieces_in_one_standard_file(tmp_path):
    wide = s.SparseConv3d(WIDTH, 96, 3), s.SparseMaxPool3d(2), s.SparseConv3d(96, 96, 3, groups=96)
    model = Model(
        lambda x, net, pool: (y := net(x), pool(y)),
        s.SparseSequential(*wide),
        s.SparseGlobalAvgPool(),
    )
    run = exported(model, s.SparseTensor(*cloud(1)), tmp_path)
    arrays = cloud(30_001, side=40)
    sparse, pooled = model(s.SparseTensor(*arrays))
    assert_same(run(*arrays), [*arrays_of(sparse), pooled])
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    file = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(file, full_check=True)
    assert [(each.domain, each.version) for each in file.opset_import] == [("", 18)]
    assert not file.functions and b"site_models" not in file.SerializeToString()
    assert [each.name for each in file.graph.input] == ["feats", "coords"]
    assert [each.name for each in file.graph.output] == ["out_feats", "out_coords", "out_feats_1"]


def test_bad_input_fails_in_a_node_that_says_why(tmp_path):
    run = exported(s.SparseConvTranspose3d(WIDTH, 1, 2, 2), s.SparseTensor(*cloud(9)), tmp_path)
    for message, rows, coords in [
        ("must be distinct", 2, [[0, 1, 1, 1], [0, 1, 1, 1]]),
        ("must not be negative", 1, [[-1, 1, 1, 1]]),
        ("same number of rows", 2, [[0, 1, 1, 1]]),
        (r"under 2\^62", 2, [[0, 0, 0, 0], [0, 2**22, 2**22, 2**22]]),
        ("fit in int32", 1, [[0, 2**30, 0, 0]]),
    ]:
        with pytest.raises(Exception, match=message):
            run(torch.ones(rows, WIDTH), torch.tensor(coords).int())


def test_a_sum_checks_its_sites_and_a_grid_its_extent(tmp_path):
    def dense_sum(x, layer):
        first, second = (s.sparse_prune(x, x.feats[:, channel] < 50) for channel in (0, 1))
        return (layer(first) + second).to_dense()

    model, (feats, coords) = Model(dense_sum, conv(3)), cloud(50, low=0)
    run = exported(model, s.SparseTensor(*cloud(9, low=0), spatial_shape=(7, 8, 9)), tmp_path)
    assert_same(run(feats, coords), [model(s.SparseTensor(feats, coords, spatial_shape=(7, 8, 9)))])
    with pytest.raises(Exception, match=r"inside spatial_shape \(7, 8, 9\)"):
        run(feats[:1], torch.tensor([[0, 0, 8, 0]]).int())
    with pytest.raises(Exception, match="same coords"):
        run(99 * torch.eye(2, WIDTH), coords[:2])


class Adapted(nn.Module):
    def __init__(self, axes):
        super().__init__()

        def layer(name, *args, **options):
            return getattr(spconv, f"{name}{axes}d")(*args, **options)

        self.encoder = spconv.SparseSequential(
            layer("SubMConv", WIDTH, 5, 3, dilation=2, indice_key="same"),
            layer("SparseConv", 5, 5, 3, 2, 1, indice_key="down"),
            nn.BatchNorm1d(5),
            nn.ReLU(),
            layer("SparseMaxPool", 2, indice_key="pool"),
            layer("SparseConvTranspose", 5, 3, 3, 2, dilation=2, indice_key="up"),
            layer("SubMConv", 3, 5, 1),
        )
        undo = [("up", 3), ("pool", 2), ("down", 3)]
        self.decoder = spconv.SparseSequential(
            *(layer("SparseInverseConv", 5, 5, size, key) for key, size in undo)
        )
        self.pool, self.join = layer("SparseAvgPool", 3, 2), spconv.JoinTable()
        self.mean = spconv.SparseGlobalAvgPool()

    def forward(self, x):
        middle = self.encoder(x)
        out = self.join([self.decoder(middle), self.encoder[0](x)])
        return {"points": out, "grid": self.pool(middle).dense(), "mean": self.mean(middle)}


def test_the_spconv_adapter(tmp_path):
    axes = 2  # The benchmark's test has three.

    def tensor(rows, samples):
        arrays = cloud(rows, rows, side=11, samples=samples, low=0, axes=axes)
        return spconv.SparseConvTensor(*arrays, [11] * axes, max(samples) + 1)

    model = Adapted(axes)
    model(tensor(80, (0,)))
    run = exported(model, tensor(70, (0,)), tmp_path)
    for x in (tensor(150, (0, 1, 3)), tensor(1, (0,))):
        points, *others = model.eval()(x).values()
        assert_same(run(x.features, x.indices), [points.features, points.indices, *others])
    with pytest.raises(Exception, match="must be distinct"):
        run(x.features.repeat(2, 1), x.indices.repeat(2, 1))


class CountingSamples(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count, self.layer = count, spconv.SparseConv2d(WIDTH, 2, 3, 2)

    def forward(self, feats, coords):
        x = spconv.SparseConvTensor(feats, coords, [7, 7], self.count(coords))
        return self.layer(x).dense().flatten(1)


@pytest.mark.parametrize(
    "count", [lambda coords: coords[-1, 0] + 1, lambda coords: coords[-1, 0].item() + 1]
)
def test_a_batch_size_that_the_model_reads_from_its_indices(count, tmp_path):
    def arrays(*samples):
        feats, coords = cloud(40, samples=samples, low=0, axes=2)
        return feats, coords.unique(dim=0)

    model, (feats, coords) = CountingSamples(count), arrays(0, 1, 4)
    run = exported(model, arrays(0, 1), tmp_path)
    assert_same(run(feats, coords), [model(feats, coords)])
    with pytest.raises(Exception, match="under batch_size"):
        run(feats, coords.flip(0))


def test_a_fused_model_inside_one_that_takes_plain_arrays(tmp_path):
    layers = s.SparseConv2d(WIDTH, 3, 2, 2), s.SparseBatchNorm(3), s.SparseGELU()
    arrays, other = cloud(30, axes=2), cloud(50, 1, axes=2)
    model = OnArrays(s.fuse(s.SparseSequential(*layers).eval(), s.SparseTensor(*arrays)))
    assert_same(exported(model, arrays, tmp_path)(*other), model(*other))


class Branching(nn.Module):
    def forward(self, feats):
        return feats if feats.shape[0] < 10_000 else -feats


class Untranslatable(nn.Module):
    def forward(self, feats):
        return torch.special.bessel_j0(feats)


@pytest.mark.parametrize(
    "layer",
    [s.SparseMultiHeadAttention(WIDTH, 2), s.SparseDownsample(2), Branching(), Untranslatable()],
    ids=lambda layer: type(layer).__name__,
)
def test_any_other_layer_is_named_and_the_old_file_stays(layer, tmp_path):
    model, path = s.SparseSequential({"stem": conv(3), "odd": layer}), tmp_path / "model.onnx"
    path.write_bytes(b"old")
    with pytest.raises(NotImplementedError, match=f"layer 'odd' .{type(layer).__name__}"):
        s.export_onnx(model, s.SparseTensor(*cloud(20)), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_graph_that_differs_from_the_model_is_not_saved(tmp_path):
    calls = itertools.count()
    with pytest.raises(RuntimeError, match="differs from the model"):
        s.export_onnx(Model(lambda x: x + next(calls)), s.SparseTensor(*cloud(9)), tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_an_export_prints_nothing(tmp_path):
    script = """
        import os, torch, sparse3d
        os.dup2(1, 2)
        sparse3d.compat.install("spconv")
        import spconv.pytorch as spconv
        x = spconv.SparseConvTensor(torch.ones(1, 1), torch.zeros(1, 3).int(), [4, 4], 1)
        sparse3d.export_onnx(spconv.SubMConv2d(1, 1, 3), x, "model.onnx")
    """
    assert run_python(script, cwd=tmp_path) == ""
    assert (tmp_path / "model.onnx").exists()


def test_clouds_whose_density_jumps(tmp_path):
    """Searches skip many rows, and the wide layers have all, some or none of their taps filled."""
    model = s.SparseSequential(
        s.SparseConv3d(WIDTH, 40, 3), s.SparseConv3d(40, 40, 3), s.SparseConv3d(40, 40, 3, 2)
    )
    run = exported(model, s.SparseTensor(*cloud(9)), tmp_path)
    grid = torch.cartesian_prod(*map(torch.arange, (1, 6, 40, 40))).int()
    for planes, rest in [(1, 0.003), (1, 0.05), (1, 1), (0.01, 0.01), (0.0, 0.0)]:
        coords = grid[torch.rand(len(grid)) < torch.where(grid[:, 1] % 3 == 1, planes, rest)]
        feats = torch.randn(len(coords), WIDTH)
        assert_same(run(feats, coords), arrays_of(model(s.SparseTensor(feats, coords))))


def test_a_bad_example_is_refused(tmp_path):
    x = s.SparseTensor(*cloud(9))
    twice = s.SparseTensor(x.feats, torch.zeros_like(x.coords))
    examples = {"example must be": x.feats, "float32": x.half(), "distinct": twice}
    for message, example in (examples | {"no rows": s.SparseTensor(*cloud(0))}).items():
        with pytest.raises((TypeError, ValueError), match=message):
            s.export_onnx(conv(3), example, tmp_path / "model.onnx")
