"""Quantizing, collating and training on changing clouds in MLX."""

import collections
import copy
import importlib
import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.frontends import front_end
from support.fusing import cloud
from support.processes import ROOT


@pytest.fixture
def fe():
    fe = front_end("mlx")
    fe.xp.random.seed(0)
    return fe


def quantized_and_reference(fe, model, **options):
    """The model, quantized, and a plain copy whose weights are rounded in the same way."""
    reference = copy.deepcopy(model)
    for layer in reference.modules():
        if isinstance(layer, fe.nn.Linear):
            parts = fe.xp.quantize(layer.weight, **options)
            layer.weight = fe.xp.dequantize(*parts, **options).astype(layer.weight.dtype)
    fe.nn.quantize(model, **options)
    assert not any(isinstance(layer, fe.nn.Linear) for layer in model.modules())
    return model, reference


@pytest.mark.parametrize("rows", [0, 30])
@pytest.mark.parametrize("options", [{"group_size": 32, "bits": 8}, {"mode": "mxfp4"}])
def test_a_quantized_linear_layer_takes_the_tensor(fe, options, rows):
    layers = fe.SparseLinear(32, 64), fe.SparseReLU(), fe.SparseLinear(64, 32, bias=False)
    net = fe.SparseSequential(*layers, fe.SparseGlobalAvgPool(), fe.nn.Linear(32, 3))
    net, reference = quantized_and_reference(fe, net, **options)
    x = cloud(fe, rows=rows, channels=32)
    assert isinstance(net[0], fe.nn.QuantizedLinear) and net[0](x)._sites is x._sites
    assert_allclose(fe.numpy(net(x)), fe.numpy(reference(x)), atol=1e-5)
    with pytest.raises(ValueError, match="32 channels"):
        net[0](cloud(fe))


@pytest.mark.parametrize("use_checkpoint", [False, True])
@pytest.mark.parametrize("modulated", ["", "Modulated"])
@pytest.mark.parametrize("cross", ["", "Cross"])
def test_quantized_blocks_and_their_input_gradients(fe, cross, modulated, use_checkpoint):
    kind = getattr(fe.api.transformer, f"Mlx{modulated}SparseTransformer{cross}Block")
    block = kind(*[32] * (2 if cross else 1), 2, 2.0, use_checkpoint=use_checkpoint)
    x, normal = cloud(fe, channels=32), fe.xp.random.normal
    others = [normal((2, 32))] * bool(modulated) + [normal((2, 5, 32))] * bool(cross)
    results = []
    for model in quantized_and_reference(fe, block, group_size=32, bits=4):
        out, (grad,) = fe.vjp(lambda f, model=model: model(x.replace(f), *others).feats, [x.feats])
        results.append([fe.numpy(out), fe.numpy(grad)])
    assert_allclose(*results, atol=1e-4)


def test_quantized_inputs(fe):
    net, x = fe.SparseSequential(fe.SparseLinear(32, 32, bias=False)), cloud(fe, channels=32)
    dense = fe.nn.QQLinear.from_linear(net.eval()[0], mode="mxfp8")
    fe.nn.quantize(net, mode="mxfp8", quantize_input=True)
    assert isinstance(net[0], fe.nn.QQLinear) and net(x).shape == (2, 32)
    assert fe.list(net(x)) == fe.list(dense(x.feats))


def test_a_quantized_model_is_stored_and_fused(fe, tmp_path):
    def build():
        block = fe.api.transformer.MlxSparseTransformerBlock(32, 2)
        net = fe.SparseSequential(fe.SparseConv3d(3, 32, 3), fe.SparseLinear(32, 32), block)
        fe.nn.quantize(net, 32)
        return net.eval()

    net, native, ours, x = build(), build(), build(), cloud(fe)
    net.save_weights(str(tmp_path / "native.safetensors"))
    native.load_weights(str(tmp_path / "native.safetensors"))
    fe.api.checkpoint.mlx_save_weights(net, tmp_path / "ours.safetensors")
    fe.api.checkpoint.mlx_load_weights(ours, tmp_path / "ours.safetensors")
    assert b"._pointwise" not in pickle.dumps(net)
    for twin in (native, ours, pickle.loads(pickle.dumps(net)), fe.fuse(net, x)):
        assert_allclose(fe.list(twin(x)), fe.list(net(x)), atol=1e-5)


def collate(fe, samples):
    data = importlib.import_module(f"{fe.api.__name__}.data")
    return (data.collate if fe.name == "torch" else data.mlx_collate)(samples)


def test_collating_agrees_with_pytorch(both):
    Pair, results = collections.namedtuple("Pair", "x labels"), []
    for fe in both:
        clouds = [cloud(fe, rows, rows, batch_size=1) for rows in (5, 0, 9)]
        samples = [
            {
                "pair": Pair(x, fe.VarLenTensor(x.feats[:, 0])),
                "others": [n, np.float32([n, 1]), fe.array([n], "float32"), n > 0],
                "name": f"scan {n}",
            }
            for n, x in enumerate(clouds)
        ]
        batch = collate(fe, samples)
        x, labels = batch["pair"]
        assert type(batch["pair"]) is Pair and batch["name"] == ["scan 0", "scan 1", "scan 2"]
        assert fe.list(x.seqlen) == fe.list(labels.seqlen) == [5, 0, 9]
        results.append(map(fe.numpy, [x.feats, x.coords, labels.feats, *batch["others"]]))
    for expected, actual in zip(*results, strict=True):
        assert_array_equal(actual, expected, strict=True)


def test_samples_that_cannot_be_collated(fe):
    x = cloud(fe)
    for samples, error, message in [
        (x, TypeError, "Put it in a list"),
        ([], ValueError, "at least one"),
        ([(x, 1), (x, "a")], TypeError, r"sample\[1\]"),
        ([{"a": 1}, {"b": 1}], ValueError, "same keys"),
        ([(x, np.ones(2)), (x, np.ones(3))], ValueError, "MlxVarLenTensor"),
    ]:
        with pytest.raises(error, match=message):
            collate(fe, samples)


def test_the_documented_step_follows_each_cloud(fe):
    """The clouds differ only in their sites, which is when a compiled step would replay."""
    page = (ROOT / "docs" / "apple.md").read_text(encoding="utf-8")
    (recipe,) = [each for each in re.split(r"```\w*", page) if "def train_step" in each]
    names = {}
    exec(recipe, names)
    model, first, losses = names["model"], cloud(fe), []
    for seed in range(3):
        x = cloud(fe, seed).replace(first.feats)
        labels, before = x.replace(x.feats.argmax(1)), copy.deepcopy(model)
        scores = fe.numpy(before(copy.deepcopy(x)).feats)
        chosen = scores[np.arange(len(scores)), fe.numpy(labels.feats)]
        losses.append(names["train_step"](x, labels).item())
        assert losses[-1] == pytest.approx(np.mean(np.log(np.exp(scores).sum(1)) - chosen), 1e-4)
        assert fe.list(model.head.weight) != fe.list(before.head.weight)
    assert len(set(losses)) == 3


def test_compiling_refuses_sites_as_arguments(fe):
    layer, x = fe.SparseConv3d(3, 3, 3), cloud(fe)
    with pytest.raises(ValueError, match="trees of arrays"):
        fe.xp.compile(lambda x: layer(x).feats)(x)
    with pytest.raises(ValueError, match="compile"):
        fe.xp.compile(lambda *arrays: layer(fe.SparseTensor(*arrays)).feats)(x.feats, x.coords)
