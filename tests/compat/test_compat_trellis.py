"""Both TRELLIS adapters, through the module paths that their models import."""

import copy
import importlib
import importlib.util
import json
import pickle
import sys
from types import ModuleType

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from benchmarks.networks import ADAPTER as spconv
from sparse3d.compat import _importer, install
from sparse3d.compat._spconv.activation import Activation
from support.adapting import random_coords
from support.processes import ROOT
from support.spconv_duplicates import crowded_input

GOLDEN = ROOT / "tests" / "golden"
RECORDINGS = json.loads((GOLDEN / "trellis2.json").read_text())
COMMON_NAMES = {
    "basic": "SparseTensor sparse_cat sparse_unbind",
    "linear": "SparseLinear",
    "nonlinearity": "SparseReLU SparseSiLU SparseGELU SparseActivation",
    "norm": "SparseGroupNorm SparseLayerNorm SparseGroupNorm32 SparseLayerNorm32",
    "conv": "SparseConv3d SparseInverseConv3d",
    "spatial": "SparseDownsample SparseUpsample",
    "attention": "SparseMultiHeadAttention sparse_scaled_dot_product_attention "
    "sparse_windowed_scaled_dot_product_self_attention",
}
OWN_NAMES = {
    "trellis2": {
        "basic": "VarLenTensor varlen_cat varlen_unbind",
        "spatial": "SparseSpatial2Channel SparseChannel2Spatial",
        "attention": "SparseRotaryPositionEmbedder SparseMultiHeadRMSNorm "
        "sparse_windowed_scaled_dot_product_cross_attention",
    },
    "trellis": {
        "basic": "sparse_batch_broadcast sparse_batch_op",
        "spatial": "SparseSubdivide",
        "attention": "SerializeMode SerializeModes "
        "sparse_serialized_scaled_dot_product_self_attention",
    },
}


def installed(library):
    install(library)
    return importlib.import_module(f"{library}.modules.sparse")


def line(sp, xs, values):
    coords = torch.tensor([[0, x, 0, 0] for x in xs], dtype=torch.int32)
    return sp.SparseTensor(torch.tensor(values, dtype=torch.float32).reshape(len(xs), -1), coords)


def cloud(sp, channels):
    coords = torch.from_numpy(random_coords(0, 120, (8, 8, 8)))
    return sp.SparseTensor(feats=torch.randn(120, channels), coords=coords)[:]


def assert_trains(model, out):
    out.square().mean().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


@pytest.mark.parametrize("library", OWN_NAMES)
def test_every_name_is_there(library):
    sp = installed(library)
    for submodule, names in [*COMMON_NAMES.items(), *OWN_NAMES[library].items()]:
        module = importlib.import_module(f"{sp.__name__}.{submodule}")
        assert all(getattr(module, name) is getattr(sp, name) for name in names.split())
    assert issubclass(sp.SparseLinear, nn.Linear)
    assert sp.transformer.SparseFeedForwardNet(4).mlp[2].out_features == 4


@pytest.mark.parametrize("library", OWN_NAMES)
def test_the_rest_of_the_package_is_left_alone(library, tmp_path, monkeypatch):
    files = {
        "__init__.py": "from . import models",
        "modules/norm.py": "OWN = True",
        "modules/sparse/__init__.py": "raise ImportError('needs CUDA')",
        "models/__init__.py": "from ..modules import sparse as sp, norm\n"
        "from ..modules.sparse.transformer import ModulatedSparseTransformerCrossBlock",
    }
    for name, text in files.items():
        (tmp_path / library / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / library / name).write_text(text)
    install(library)
    monkeypatch.syspath_prepend(tmp_path)
    models = importlib.import_module(library).models
    assert models.norm.OWN and models.sp is installed(library)
    assert models.sp.SparseConv3d.__module__.startswith("sparse3d.compat")


@pytest.mark.parametrize(
    ("library", "real"),
    [
        ("trellis2", "trellis2.modules.sparse"),
        ("trellis2", "flex_gemm"),
        ("trellis", "trellis.modules.sparse"),
        ("spconv", "spconv"),
    ],
)
def test_installing_too_late_is_an_error(library, real, monkeypatch):
    monkeypatch.setitem(sys.modules, real, ModuleType(real))
    with pytest.raises(RuntimeError, match=f"the real {real} is imported already"):
        install(library)
    assert _importer._ADAPTERS.modules == {}
    with pytest.raises(ValueError, match="library must be one of"):
        install("warpconvnet")


@pytest.mark.parametrize("case", RECORDINGS)
def test_trellis2_recordings(case):
    sp, recording = installed("trellis2"), RECORDINGS[case]
    arrays = safetensors.torch.load_file(GOLDEN / "trellis2.safetensors")
    owner = sp.transformer if "Block" in recording["layer"] else sp
    layer, prefix = getattr(owner, recording["layer"])(**recording["kwargs"]), f"{case}/state/"
    state = {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}
    layer.eval().load_state_dict(state)
    x = sp.SparseTensor(arrays[f"{case}/feats"], arrays["coords"])
    extras = {name: arrays[f"{case}/{name}"] for name in recording["extra_inputs"]}
    out = layer(x, *(x.replace(a) if n == "subdivision" else a for n, a in extras.items()))
    assert torch.equal(out.coords, arrays[f"{case}/out_coords"])
    assert_close(out.feats, arrays[f"{case}/out_feats"], atol=1e-4, rtol=0)


def test_trellis2_settings_choose_the_keys(monkeypatch):
    monkeypatch.setenv("ATTN_BACKEND", "xformers")
    sp = installed("trellis2")
    assert (sp.config.CONV, sp.config.ATTN, sp.config.DEBUG) == ("flex_gemm", "xformers", False)
    assert sp.conv.config.FLEX_GEMM_HASHMAP_RATIO == 2.0
    sp.config.set_debug(True), sp.config.set_attn_backend("flash_attn_3")
    assert (sp.config.ATTN, sp.config.DEBUG) == ("flash_attn_3", True)
    for backend, name, shape, expected in [
        ("flex_gemm", "weight", (3, 1, 1, 1, 2), [10, 32, 54]),
        ("spconv", "conv.weight", (3, 1, 1, 1, 2), [30, 41, 52]),
        ("torchsparse", "conv.kernel", (2, 3), [30, 41, 52]),
    ]:
        sp.config.set_conv_backend(backend)
        layer = sp.SparseConv3d(2, 3, 1, bias=False)
        layer.load_state_dict({name: torch.arange(6.0).reshape(shape)})
        other = {"weight" if "conv" in name else "conv.weight": torch.ones(3, 1, 1, 1, 2)}
        with pytest.raises(RuntimeError, match="was saved on the .* backend"):
            layer.load_state_dict(other, strict=False)
        for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            assert each(line(sp, [0], [1, 10])).feats.tolist() == [expected] and repr(each)


@pytest.mark.parametrize("training", [True, False])
def test_a_trellis2_autoencoder(training):
    sp = installed("trellis2")
    names = "down", "subdiv", "up", "out"
    layers = (
        sp.SparseConv3d(32, 8, 3),
        sp.SparseLinear(8, 8),
        sp.SparseConv3d(8, 16, 3),
        sp.SparseConv3d(2, 1, 3),
    )
    model = nn.ModuleDict(zip(names, layers, strict=True)).train(training)
    assert list(model.state_dict()) == [f"{n}.{p}" for n in names for p in ("weight", "bias")]
    x = cloud(sp, 4)
    x._shape = torch.Size([2, 4])
    x.register_spatial_cache("layout", x.layout)
    z = model.down(sp.SparseSpatial2Channel(2)(x))
    truth = z.get_spatial_cache("subdivision")
    if not training:
        z = sp.SparseTensor(z.feats, z.coords)
    logits = model.subdiv(z)
    mask, up = logits.replace(logits.feats > 0), sp.SparseChannel2Spatial(2)
    h = up(model.up(z), mask)
    out = model.out(h + up(z, mask).replace(up(z, mask).feats.repeat_interleave(2, 1)))
    assert truth.dtype == torch.bool and truth.shape == logits.feats.shape and truth.sum() == 120
    assert torch.equal(out.coords, x.coords) if training else len(out.feats) == mask.feats.sum()
    assert_trains(model, out.feats.mean() + logits.feats.mean())


def test_a_trellis2_flow_model():
    sp = installed("trellis2")
    options = {"use_rope": True, "share_mod": True, "qk_rms_norm": True, "qk_rms_norm_cross": True}
    block = sp.transformer.ModulatedSparseTransformerCrossBlock(24, 6, num_heads=2, **options)
    block.use_checkpoint = True
    context = sp.VarLenTensor.from_tensor_list([torch.randn(3, 6), torch.randn(5, 6)])
    x = cloud(sp, 12)
    out = block(sp.sparse_cat([x, x], dim=-1), torch.randn(2, 144), context)
    assert_trains(block, (out * out.std(dim=[1], keepdim=True) - 0.1 * out).feats)


def test_flex_gemm():
    install("trellis2")
    ops = importlib.import_module("flex_gemm").ops
    ops.spconv.set_algorithm(ops.spconv.Algorithm.IMPLICIT_GEMM), ops.spconv.set_hashmap_ratio(3.0)
    x, shape = line(installed("trellis2"), [0, 1, 2], [1, 2, 4]), torch.Size([1, 1, 8, 1, 1])
    convolve, weight = ops.spconv.sparse_submanifold_conv3d, torch.ones(1, 3, 3, 3, 1)
    out, cache = convolve(x.feats, x.coords, shape, weight)
    again, reused = convolve(out, x.coords.clone(), shape, weight, torch.ones(1), cache)
    assert out.flatten().tolist() == [3, 7, 6] and again.flatten().tolist() == [11, 17, 14]
    assert reused._sites is cache._sites
    assert convolve(x.feats, x.coords * 2, shape, weight, None, cache)[0].tolist() == [
        [1],
        [2],
        [4],
    ]
    grid = torch.tensor([[[1.0, 0.5, 0.5], [2.9, 0.5, 0.5], [6.0, 0.5, 0.5]]])
    sampled = ops.grid_sample.grid_sample_3d(x.feats, x.coords, shape=shape, grid=grid)
    assert_close(sampled, torch.tensor([[[1.5], [4.0], [0.0]]]))


def test_trellis_convolutions():
    sp = installed("trellis")
    assert (sp.BACKEND, sp.DEBUG) == ("spconv", False)
    layer, x = sp.SparseConv3d(1, 1, 3, indice_key="res"), line(sp, [0, 1, 2], [1, 2, 4])
    weight = torch.zeros(1, 3, 3, 3, 1)
    weight[0, :, 1, 1, 0] = torch.tensor([1.0, 10, 100])
    layer.load_state_dict({"conv.weight": weight, "conv.bias": torch.ones(1)})
    assert layer(x).feats.flatten().tolist() == [211, 422, 43]
    skip = sp.SparseConv3d(2, 3, 1, bias=False)
    skip.load_state_dict({"conv.weight": torch.arange(6.0).reshape(3, 1, 1, 1, 2)})
    assert skip(line(sp, [0], [1, 10])).feats.tolist() == [[30, 41, 52]]

    down = sp.SparseConv3d(1, 2, (2, 1, 1), (2, 1, 1), padding=0, bias=False, indice_key="a")
    up = sp.SparseInverseConv3d(2, 1, (2, 1, 1), (2, 1, 1), bias=False, indice_key="a")
    down.load_state_dict({"conv.weight": torch.ones(2, 2, 1, 1, 1)})
    up.load_state_dict({"conv.weight": torch.arange(4.0).reshape(1, 2, 1, 1, 2)})
    assert down(x).feats.tolist() == [[3, 3]]  # The last voxel lies past spconv's output shape.
    assert up(down(x)).feats.flatten().tolist() == [3, 15, 0]

    sp.set_backend("torchsparse")
    layer = sp.SparseConv3d(1, 1, 3, bias=False)
    kernel = torch.zeros(27, 1, 1)
    kernel[12:15, 0, 0] = torch.tensor([1.0, 10, 100])
    layer.load_state_dict({"conv.kernel": kernel})
    assert layer(x).feats.flatten().tolist() == [210, 421, 42]


def test_trellis_resampling():
    sp = installed("trellis")
    x = line(sp, [4, 0, 1], [4, 1, 2])
    coarse = sp.SparseDownsample(2)(x)
    coarser = sp.SparseDownsample((4, 1, 1))(coarse)
    assert coarse.feats.flatten().tolist() == [1, 2] and coarser.feats.tolist() == [[1]]
    joined = coarse.replace(
        torch.cat([coarse.feats, sp.SparseUpsample((4, 1, 1))(coarser).feats], 1)
    )
    restored = sp.SparseUpsample(2)(joined)
    assert torch.equal(restored.coords, x.coords) and restored.feats[:, 0].tolist() == [2, 1, 1]
    fine = sp.SparseSubdivide()(x)
    assert fine.coords[:3].tolist() == [[0, 8, 0, 0], [0, 8, 0, 1], [0, 8, 1, 0]]
    assert (fine + sp.SparseSubdivide()(x)).feats.flatten().tolist() == [8] * 8 + [2] * 8 + [4] * 8


def test_trellis_tensors():
    sp = installed("trellis")
    coords = torch.tensor([[0, 0, 0, 0], [1, 0, 0, 0], [1, 0, 0, 1]], dtype=torch.int32)
    x = sp.SparseTensor(torch.ones(3, 2), coords, torch.Size([2, 2]), [slice(0, 1), slice(1, 3)])
    assert isinstance(sp.sparse_cat([x, x])[1], sp.SparseTensor)
    assert x.dense().shape == (2, 2, 1, 1, 2)
    assert sp.sparse_batch_broadcast(x, torch.tensor([5, 7])).tolist() == [[5, 5], [7, 7], [7, 7]]
    assert sp.sparse_batch_op(x, torch.eye(2)).feats.tolist() == [[2, 1], [1, 2], [1, 2]]
    with pytest.raises(ValueError, match="layout has samples"):
        sp.SparseTensor(x.feats, coords, layout=[slice(0, 2), slice(2, 3)])


def test_trellis_blocks():
    old, new = installed("trellis"), installed("trellis2")
    x, mod, context = cloud(old, 8), torch.randn(2, 48), torch.randn(2, 3, 5)
    block = old.transformer.SparseTransformerBlock(8, 2, 4.0, "windowed", 4, None, 2, None, True)
    twin = new.transformer.SparseTransformerBlock(8, 2, 4.0, "windowed", 4, (2, 2, 2))
    twin.load_state_dict(block.state_dict())
    assert block.use_checkpoint and isinstance(block.attn, old.SparseMultiHeadAttention)
    assert_close(block(x).feats, twin(x).feats)

    block, twin = (
        sp.transformer.ModulatedSparseTransformerCrossBlock(8, 5, 2, share_mod=True)
        for sp in (old, new)
    )
    assert twin.state_dict().keys() - block.state_dict().keys() == {"modulation"}
    twin.load_state_dict(block.state_dict() | {"modulation": torch.zeros(48)})
    out = pickle.loads(pickle.dumps(block))(x, mod, context)
    assert_close(out.feats, twin(x, mod, context).feats)
    for options in ({"attn_mode": "serialized"}, {"use_rope": True}):
        with pytest.raises(NotImplementedError, match=next(iter(options))):
            old.transformer.SparseTransformerBlock(8, 2, **options)


def test_a_trellis_decoder_in_half_precision():
    sp = installed("trellis")
    model = nn.Sequential(
        sp.SparseConv3d(8, 8, 3, indice_key="res_8"),
        sp.SparseDownsample(2),
        sp.transformer.SparseTransformerBlock(8, 2, attn_mode="windowed", window_size=2),
        sp.SparseUpsample(2),
        sp.SparseGroupNorm32(2, 8),
        sp.SparseSiLU(),
        sp.SparseSubdivide(),
        sp.SparseConv3d(8, 4, 1, indice_key="res_16"),
    )
    x = cloud(sp, 8)
    expected = model(x).feats
    for module in model.modules():  # As TRELLIS casts a model: by class, through `.data`.
        if isinstance(module, (nn.Linear, sp.SparseConv3d, sp.SparseInverseConv3d)):
            for parameter in module.parameters():
                parameter.data = parameter.data.half()
    out = model(x.type(torch.float16))
    assert isinstance(out, sp.SparseTensor) and out.dtype == torch.float16
    assert_close(out.feats.float(), expected, atol=8 * 2**-10 * expected.abs().max().item(), rtol=0)
    assert_trains(model, out.feats.float())


@pytest.mark.parametrize("backend", ["spconv", "torchsparse"])
def test_resetting_reaches_wrapped_weights(backend):
    sp = installed("trellis")
    sp.set_backend(backend)
    layer = sp.SparseConv3d(3, 8, 3)
    for parameter in layer.parameters():
        nn.init.constant_(parameter, 9)
    layer.reset_parameters()
    assert all(0 < parameter.abs().max() <= 1 / 9 for parameter in layer.parameters())


def test_the_default_backend_convolves_onto_other_sites():
    sp = installed("trellis2")
    layer = sp.SparseConv3d(1, 1, 3, bias=False)
    nn.init.ones_(layer.weight)
    assert layer(line(sp, [0, 2], [1, 4]), onto=line(sp, [1], [0])).feats.tolist() == [[5]]


@pytest.mark.filterwarnings("ignore:indices has duplicate")
@pytest.mark.parametrize("library", ["trellis", "trellis2"])
def test_duplicates_on_the_spconv_backend_are_spconv_s(library, monkeypatch):
    monkeypatch.setenv("SPARSE_CONV_BACKEND", "spconv")
    sp, theirs = installed(library), crowded_input(spconv, 3)
    layers = nn.Sequential(
        sp.SparseConv3d(3, 4, 3),
        sp.SparseConv3d(4, 4, 3, 2, padding=1, indice_key="down"),
        sp.SparseInverseConv3d(4, 2, 3, 2, indice_key="down"),
        sp.SparseConv3d(2, 2, 3, dilation=2),
    )
    twin = spconv.SparseSequential(
        spconv.SubMConv3d(3, 4, 3),
        spconv.SparseConv3d(4, 4, 3, 2, 1, indice_key="down"),
        spconv.SparseInverseConv3d(4, 2, 3, "down"),
        spconv.SubMConv3d(2, 2, 3, dilation=2),
    )
    twin.load_state_dict({k.replace("conv.", ""): v for k, v in layers.state_dict().items()})
    out, expected = layers(sp.SparseTensor(theirs.features, theirs.indices)), twin(theirs)
    assert_close((out.coords, out.feats), (expected.indices, expected.features))
    losses = out.feats.square().sum(), expected.features.square().sum()
    assert_close(*(torch.autograd.grad(loss, theirs.features) for loss in losses))
    if library == "trellis":
        assert_close(out.dense(), expected.dense())


def test_spconv_s_fused_activation_applies():
    sp = installed("trellis")
    layer, x = sp.SparseConv3d(2, 4, 3).eval(), sp.SparseTensor.full([0] * 3 + [2] * 3, (1, 2), 1)
    expected = layer(x).feats.sigmoid()
    layer.conv.act_type = Activation.Sigmoid
    assert_close(layer(x).feats, expected)


def test_the_mesh_extractor_gets_its_check_without_kaolin():
    install("trellis")
    check, x = importlib.import_module("kaolin.utils.testing").check_tensor, torch.ones(4, 3)
    assert check(x, (None, 3), torch.float32, "cpu") and not check(x, (4,), throw=False)
    with pytest.raises(ValueError, match=r"shape \(None, 8\), got \(4, 3\)"):
        check(x, (None, 8))
    for wrong in ({"dtype": torch.int64}, {"device": "cuda"}):
        with pytest.raises(TypeError):
            check(x, **wrong)


def test_a_real_kaolin_is_kept(tmp_path, monkeypatch):
    (tmp_path / "kaolin.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    install("trellis")
    assert importlib.util.find_spec("kaolin").origin == str(tmp_path / "kaolin.py")
