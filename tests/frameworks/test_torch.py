"""Convolution inside PyTorch's own machinery."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparse3d
from sparse3d._arrays.bridge import from_numpy, to_numpy
from support.frontends import HAS_FLOAT64
from support.oracle import line, random_sites
from support.processes import ROOT

needs_float64 = pytest.mark.skipif(not HAS_FLOAT64, reason="Apple GPUs have no float64")


@pytest.fixture
def x(device):
    feats = torch.tensor([[1.0], [2], [4]], device=device, requires_grad=True)
    return sparse3d.SparseTensor(feats, torch.from_numpy(line(0, 1, 2)).to(device))


@pytest.fixture
def layer(device):
    layer = sparse3d.SparseConv3d(1, 1, 3, bias=False).to(device)
    nn.init.ones_(layer.weight)
    return layer


def values(x):
    return x.feats.flatten().tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "stride"),
    [pytest.param((3, 1, 3), 1, marks=pytest.mark.slow), ((2, 2, 1), 1), ((3, 2, 1), 2)],
)
@needs_float64
def test_first_and_second_derivatives(backend, device, kernel, stride):
    torch.manual_seed(0)
    coords = torch.from_numpy(random_sites(np.random.default_rng(0), 12, (3, 2, 3))).to(device)

    def down_and_up(feats, down, bias, up):
        y = sparse3d.sparse_conv3d(sparse3d.SparseTensor(feats, coords), down, bias, stride)
        return sparse3d.sparse_inverse_conv3d(y, up, None, stride).feats

    shapes = [(12, 2), (3, *kernel, 2), (3,), (3, *kernel, 1)]
    inputs = [
        torch.randn(shape, dtype=torch.float64).to(device).requires_grad_() for shape in shapes
    ]
    assert torch.autograd.gradcheck(down_and_up, inputs)
    assert torch.autograd.gradgradcheck(down_and_up, inputs, fast_mode=True)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(backend, x, layer, dtype, training):
    with torch.autocast(x.device.type, dtype):
        y = layer.train(training)(x)
        y.feats.sum().backward()
        if HAS_FLOAT64:
            assert layer.double()(x.double()).dtype == torch.float64
            layer.float()
    assert (y.dtype, values(y), x.feats.grad.flatten().tolist()) == (dtype, [3, 7, 6], [2, 3, 2])
    assert layer.weight.grad.dtype == torch.float32
    assert layer.weight.grad[0, :, 1, 1, 0].tolist() == [3, 7, 6]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(backend, x, reentrant, monkeypatch):
    # On a GPU the second forward pass runs on autograd's thread, which `use_backend` leaves out.
    monkeypatch.setenv("SPARSE3D_BACKEND", backend)
    network = nn.Sequential(
        sparse3d.SparseConv3d(1, 4, 3, 2),
        sparse3d.SparseSiLU(),
        sparse3d.SparseInverseConv3d(4, 2, 3, 2),
    ).to(x.device)
    leaves = [x.feats, *network.parameters()]
    expected = torch.autograd.grad(network(x).feats.sum(), leaves)
    if reentrant:
        out = checkpoint(lambda feats: network(x.replace(feats)).feats, x.feats, use_reentrant=True)
    else:
        out = checkpoint(network, x, use_reentrant=False).feats
    out.sum().backward()
    torch.testing.assert_close([leaf.grad for leaf in leaves], list(expected), rtol=0, atol=0)


def test_caches_made_in_inference_mode_serve_training(backend, x, layer):
    with torch.inference_mode():
        assert (values(layer(x)), x.batch_broadcast_map.tolist()) == ([3, 7, 6], [0, 0, 0])
    layer(x).feats.index_select(0, x.batch_broadcast_map).sum().backward()
    assert x.feats.grad.flatten().tolist() == [3, 3, 0]


def test_edits_that_no_version_counter_sees(backend, x, layer):
    layer(x)
    layer.weight.data.mul_(2)
    # On a GPU, comparing contents would make every layer wait, so only counted edits are seen.
    (x.coords.numpy() if x.coords.is_cpu else x.coords)[2, 1] = 9
    assert values(layer(x)) == [6, 6, 8]


def test_a_large_output_can_be_edited_in_place(backend, device):
    x = sparse3d.SparseTensor.full((0, 0, 0, 31, 31, 31), (1, 1), 1.0).to(device)
    weight = torch.ones(40, 1, 1, 1, 1, device=device, requires_grad=True)
    sparse3d.SparseReLU(inplace=True)(sparse3d.sparse_conv3d(x, weight)).feats.sum().backward()
    assert weight.grad.unique().tolist() == [32**3]


def test_a_layer_left_behind_names_both_devices(x, layer):
    for module in (layer, sparse3d.SparseLinear(1, 1)):
        with pytest.raises(ValueError, match=f"weight is on meta but feats is on {x.device}"):
            module.to("meta")(x)
    with pytest.raises(ValueError, match=f"meta.*{x.device}"):
        sparse3d.SparseTensor(x.feats.to("meta"), x.coords)


@needs_float64
def test_moving_with_a_warm_cache(backend, x, layer):
    layer(x)
    moved = x.to(x.device, torch.float64, non_blocking=True, copy=True)
    assert (moved.coords.dtype, values(layer.double()(moved))) == (torch.int32, [3, 7, 6])
    assert moved.coords.data_ptr() != x.coords.data_ptr()


def test_the_bridge_shares_memory_and_cuts_no_gradient():
    tensor = torch.zeros(3, dtype=torch.bfloat16)
    to_numpy(tensor)[0] = 0x3F80
    assert tensor.tolist() == [1, 0, 0]
    array = np.zeros(3)
    assert from_numpy(array, tensor.device).data_ptr() == array.ctypes.data
    with pytest.raises(ValueError, match="cut its gradient"):
        to_numpy(tensor.requires_grad_())


def test_saved_tensors_open_with_weights_only(x):
    file = io.BytesIO()
    torch.save([x.detach(), sparse3d.VarLenTensor(x.feats.detach())], file)
    file.seek(0)
    assert [values(each) for each in torch.load(file, weights_only=True)] == [[1, 2, 4]] * 2


def test_format_1_still_opens():
    # A stride-2 layer's output on x = 4, 0, 1 in a 6^3 grid. Never regenerate this file.
    coarse = torch.load(ROOT / "tests" / "stored" / "format1.pt", weights_only=True)
    y = sparse3d.sparse_inverse_conv3d(coarse, torch.ones(1, 2, 2, 2, 1), stride=2, indice_key="a")
    assert (values(y), y.coords[:, 1].tolist(), y.spatial_shape) == ([4, 3, 3], [4, 0, 1], (6,) * 3)
    assert (len(y), y._scale, y.get_spatial_cache()) == (2, (1, 1, 1), {"note": "kept"})


def test_a_later_format_is_refused(x):
    with pytest.raises(ValueError, match="format 99.*Upgrade"):
        x.__setstate__(x.__getstate__() | {"format": 99})


def test_sync_batch_norm_conversion(x):
    norm = nn.SyncBatchNorm.convert_sync_batchnorm(sparse3d.SparseBatchNorm(1)).to(x.device)
    assert isinstance(norm.bn, nn.SyncBatchNorm)
    assert values(norm.eval()(x)) == pytest.approx([1, 2, 4], 1e-4)


def test_every_modules_class_can_be_swapped_as_fsdp_does():
    class Wrapper:
        pass

    members = [
        getattr(api, name) for api in (sparse3d, sparse3d.transformer) for name in api.__all__
    ]
    kinds = [each for each in members if isinstance(each, type) and issubclass(each, nn.Module)]
    assert sparse3d.SparseUNet in kinds
    for kind in kinds:
        module = object.__new__(kind)
        module.__class__ = type("Wrapped", (Wrapper, kind), {})
        assert isinstance(module, Wrapper)


def test_attention_with_no_keys_follows_autocast(device):
    q, kv = (sparse3d.VarLenTensor(torch.ones(s, device=device)) for s in [(3, 1, 8), (0, 2, 1, 8)])
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        out = sparse3d.sparse_scaled_dot_product_attention(q, kv)
    assert (out.dtype, out.feats.count_nonzero()) == (torch.bfloat16, 0)
