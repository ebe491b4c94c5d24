"""The torchsparse adapter's layers: against recordings, a plain oracle, and as models use them."""

import copy
import importlib
import pickle
import warnings

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from sparse3d import use_backend
from sparse3d._arrays.framework import TORCH
from sparse3d._arrays.plan_ops import DevicePlanOps
from support.adapting import random_coords
from support.recorded_layers import recorded_cases, replay
from support.torchsparse_kit import (
    cells_of,
    installed,
    line,
    multiplied,
    ones,
    planned,
    reset_settings,
    tensor,
    values,
)

CASES = recorded_cases("torchsparse")
ALONG_X = (3, 1, 1)
HALVING = (2, 1, 1), (2, 1, 1)


@pytest.fixture(autouse=True)
def initial_settings():
    yield
    reset_settings()


@pytest.fixture(params=["2.1", "2.0", "1.4"])
def ts(request, fresh_imports):
    return installed(request.param)


def network(ts):
    torch.manual_seed(0)
    return ts.backbones.SparseResUNet(4, [4, 6], [6, 4], in_channels=3)


def cloud(ts, seed=0):
    feats = torch.randn(200, 3, generator=torch.Generator().manual_seed(seed))
    return tensor(ts, feats, random_coords(seed, 200, (8, 8, 8)))


@pytest.mark.filterwarnings("ignore:As in release", "ignore:coords has negative")
@pytest.mark.parametrize("planner", ["host", "device"])
@pytest.mark.parametrize("name", CASES)
def test_recorded_case(name, planner, monkeypatch):
    """The device's planner runs what a GPU would, with edits seen by version, on CPU tensors."""
    installed(CASES[name]["library"].split()[1])
    if planner == "host":
        return replay("torchsparse", name)
    monkeypatch.setattr(type(TORCH), "plan_ops", lambda self, like: DevicePlanOps(like.device))
    monkeypatch.setattr(type(TORCH), "version", lambda self, coords: coords._version)
    with use_backend("portable"):
        return replay("torchsparse", name)


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@pytest.mark.filterwarnings("ignore:coords has negative")
@pytest.mark.parametrize("mode", ["1.4", "2.0", "hashmap", "hashmap_on_the_fly"])
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(triples(1, 4), st.just((1, 1, 1)) | triples(1, 3), triples(0, 1), st.integers(0, 99))
def test_layers_and_gradients_follow_the_rules(mode, kernel, stride, padding, seed):
    is_old = mode in ("1.4", "2.0")
    ts, kernel = installed(mode if is_old else "2.1"), (max(kernel[0], 2), *kernel[1:])
    options = {} if is_old else {"padding": padding, "config": {"kmap_mode": mode}}
    down, up = (
        ts.nn.Conv3d(2, 2, kernel, stride, bias=True, transposed=back, **options).double()
        for back in (False, True)
    )
    cells = random_coords(seed, 25, (5, 4, 6)) - [0, seed % 3, 0, 0]
    feats = torch.randn(25, 2, dtype=torch.float64, requires_grad=True)
    coarse = down(tensor(ts, feats, cells, 1 + seed % 2))
    fine = up(coarse)
    found, pairs = planned(mode, cells, kernel, stride, getattr(down, "padding", padding))
    middle = multiplied(feats, down, pairs, len(found))
    expected = multiplied(middle, up, pairs, 25, backwards=True)
    assert cells_of(ts, coarse) == found and cells_of(ts, fine) == cells.tolist()
    assert_close((coarse.F, fine.F), (middle, expected))
    leaves = feats, *down.parameters(), *up.parameters()
    assert_close(*(torch.autograd.grad(out.square().sum(), leaves) for out in (fine.F, expected)))


def test_a_network_builds_each_map_once(ts, searches):
    network(ts)(cloud(ts))[-1].F.sum().backward()
    assert sorted(geometry.kernel[0] for geometry in searches) == [2, 2, 3, 3, 3]


def with_caches(ts, feats, coords, source):
    x = ts.SparseTensor(feats, coords, source.s)
    for name in ("cmaps", "kmaps") if ts.__version__ != "2.1.0" else ("_caches",):
        setattr(x, name, getattr(source, name))
    return x


def test_a_rebuilt_tensor_goes_back_up_with_the_caches_that_it_is_given(ts, searches):
    coarse = ones(ts, *HALVING)(line(ts, [5, 0, 1], [4, 1, 2]))
    up = ones(ts, *HALVING, transposed=True)
    assert values(up(with_caches(ts, coarse.F * 2, coarse.C.clone(), coarse))) == [8, 6, 6]
    assert len(searches) == 1
    assert values(up(with_caches(ts, coarse.F[1:], coarse.C[1:], coarse))) == [4, 0, 0]
    with pytest.raises(ValueError, match="caches hold none"):
        up(ts.SparseTensor(coarse.F, coarse.C, coarse.s))


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("edit", ["in place", "through numpy", "assigned"])
def test_edited_coords_never_meet_a_stale_map(ts, edit, inference):
    layer = ones(ts, ALONG_X)
    with torch.inference_mode(inference):
        x = layer(line(ts, [0, 1, 2], [1, 2, 4]))
        if edit == "assigned":
            x.C = x.C * 2
        else:
            (x.C if edit == "in place" else x.C.numpy())[:] *= 2
        assert values(x) == values(layer(x)) == [3, 7, 6]


def test_duplicates_read_a_site_s_first_row_but_are_their_own_centre(ts):
    with pytest.warns(UserWarning, match="duplicates"):
        x = ones(ts, ALONG_X)(line(ts, [1, 0, 1, 3], [1, 2, 4, 8]))
    assert values(x) == [3, 3, 6, 8]
    assert values(ones(ts, *HALVING, transposed=True)(ones(ts, *HALVING)(x))) == [6, 6, 6, 8]


def test_an_empty_tensor_passes(ts):
    x = tensor(ts, torch.zeros(0, 3), [])
    assert network(ts).eval()(x)[-1].F.shape == (0, 4)


def test_autocast_gives_half_precision_and_full_gradients(ts):
    model = network(ts).eval()
    with torch.autocast("cpu", torch.bfloat16):
        out = model(cloud(ts))[-1].F
    out.sum().backward()
    assert out.dtype == torch.bfloat16 and model.stem[0].kernel.grad.dtype == torch.float32
    exact = model(cloud(ts))[-1].F
    assert (out - exact).abs().max() < 4 * torch.finfo(torch.bfloat16).eps * exact.abs().max()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_models_and_tensors_are_copied_with_their_caches(ts, duplicate):
    model = network(ts)
    assert_close(duplicate(model)(cloud(ts))[-1].F, model(cloud(ts))[-1].F)
    with torch.no_grad():
        coarse = duplicate(ones(ts, *HALVING)(line(ts, [5, 0, 1], [4, 1, 2])))
    assert values(ones(ts, *HALVING, transposed=True)(coarse)) == [4, 3, 3]


def test_pickles_name_a_module_that_needs_no_install_or_torchsparse_s_own(ts):
    layers = nn.Sequential(ones(ts, ALONG_X), ts.nn.BatchNorm(1, eps=3), ts.nn.ReLU()).eval()
    data = pickle.dumps((layers, line(ts, [0, 1], [1, 3])), 2)
    homes = {"Conv3d": "conv", "BatchNorm": "norm", "ReLU": "activation"}
    paths = {name: f"nn.modules.{home}" for name, home in homes.items()}
    for name, path in (paths | {"SparseTensor": "tensor"}).items():
        own = getattr(importlib.import_module(f"torchsparse.{path}"), name)
        ours = f"sparse3d.compat.torchsparse\n{own.__qualname__}\n".encode()
        assert ours in data
        data = data.replace(ours, f"torchsparse.{path}\n{name}\n".encode())
    model, x = pickle.loads(data)
    assert values(model(x)) == [2, 2]


@pytest.mark.slow
def test_a_compiled_model_follows_its_input(ts):
    layers = nn.Sequential(ones(ts, ALONG_X), ts.nn.ReLU(), ones(ts, *HALVING))
    compiled = torch.compile(layers, backend="eager")
    for xs, expected in ([0, 1, 3], [6, 4]), ([0, 2, 7], [1, 2, 4]):
        assert values(compiled(line(ts, xs, [1, 2, 4]))) == expected


def test_the_backbones_have_torchsparse_s_keys(ts):
    shapes = {
        key: tuple(value.shape)
        for model in (ts.backbones.SparseResUNet42, ts.backbones.SparseResNet21D)
        for key, value in model(width_multiplier=0.25).state_dict().items()
    }
    assert shapes["stem.3.kernel"] == (27, 8, 8) and shapes["4.0.0.kernel"] == (3, 32, 32)
    assert shapes["decoders.0.fuse.0.shortcut.0.kernel"] == (96, 64)
    assert shapes["encoders.3.2.main.4.running_mean"] == (64,)


def test_the_global_configuration_yields_to_a_layer_s_own():
    ts = installed("2.1")
    config, layer = ts.nn.functional.conv_config, ones(ts, *HALVING)

    def run(layer):
        return values(layer(line(ts, [0, 2], [1, 2])))

    own = config.get_default_conv_config().copy()
    ts.nn.functional.set_kmap_mode("hashmap")
    assert run(layer) == [1]
    config.set_global_conv_config({"kmap_mode": "hashmap"})
    assert run(layer) == [1, 2] and run(ones(ts, *HALVING, config=own)) == [1]
    config.clear_global_conv_config()
    assert run(layer) == [1]
    config.get_default_conv_config().kmap_mode = "hashmap"
    assert run(layer) == [1, 2]


def test_negative_coordinates_are_dropped_until_they_are_allowed():
    ts = installed("2.1")
    with pytest.warns(UserWarning, match="negative"):
        x = ones(ts, ALONG_X)(line(ts, [-4, -3, 1], [1, 2, 4]))
    assert values(x) == [3, 3, 4] and values(ones(ts, *HALVING)(x)) == [4]
    ts.tensor.set_allow_negative_coordinates(True)
    # torchsparse rounds its lower bound, (-4 + 1) / 2, towards zero.
    assert values(ones(ts, *HALVING)(line(ts, [-4, -2, 1], [1, 2, 4]))) == [2, 4]


def test_the_global_cache_is_shared_until_it_is_cleared():
    ts = installed("2.1")
    caches, up = ts.utils.tensor_cache, ones(ts, *HALVING, transposed=True)
    caches.set_tensor_cache_mode(caches.TensorCacheMode.GLOBAL_TENSOR_CACHE)
    coarse = ones(ts, *HALVING)(line(ts, [0, 1], [1, 2]))
    assert values(up(ts.SparseTensor(coarse.F, coarse.C, coarse.s))) == [3, 3]
    caches.clear_global_tensor_cache()
    assert line(ts, [0], [1])._caches.kmaps == {}


def test_in_14_a_strided_layer_takes_the_cached_sites():
    ts = installed("1.4")
    x = line(ts, [1, 4], [1, 2])
    x.cmaps[2, 1, 1] = torch.tensor([[4, 1, 1, 0], [4, 1, 1, 7], [0, 1, 1, 0]], dtype=torch.int32)
    assert values(ones(ts, *HALVING)(x)) == [2, 0, 1]


def test_20_has_its_own_arguments_and_rounding():
    ts = installed("2.0")
    x, layer = line(ts, [-3, -2, -1, 1], [1, 2, 4, 8]), ones(ts, *HALVING, config={"epsilon": 0.5})
    x.cmaps[2, 1, 1] = x.C[:0]
    assert layer(x).C[:, 0].tolist() == [-2, 0] and values(layer(x)) == [6, 8]
    assert torch.equal(ts.nn.functional.spdownsample(x.C, *HALVING), layer(x).C)
    assert ts.utils.quantize.sparse_quantize([[-1.5, 3, 4]]).tolist() == [[-2, 3, 4]]
    with pytest.raises(ValueError, match="kmap_mode"):
        ones(ts, config={"kmap_mode": "grid"})(x)


def test_a_model_for_14_is_told_that_it_runs_on_21():
    ts = installed("2.1")
    with pytest.raises(AttributeError, match=r"version='1\.4'"):
        line(ts, [0], [1]).cmaps  # noqa: B018
    batch_last = torch.tensor([[40, 3, 5, 0], [2, 9, 1, 1]], dtype=torch.int32)
    with pytest.warns(UserWarning, match=r"looks like \(x, y, z, batch\)"):
        ones(ts)(ts.SparseTensor(torch.ones(2, 1), batch_last))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ones(ts)(ts.SparseTensor(torch.ones(2, 1), batch_last.roll(1, 1)))


def test_dense_is_channels_last():
    ts = installed("2.1")
    x = line(ts, [2, 0], [1, 2])
    x.spatial_range = 1, 3, 2, 2
    assert x.dense().shape == (1, 3, 2, 2, 1) and x.dense()[0, :, 1, 1, 0].tolist() == [2, 0, 1]
    x.C[0, 1] = -1
    with pytest.raises(ValueError, match="outside spatial_range"):
        x.dense()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda ts: ones(ts)(torch.ones(1, 1)), "must be torchsparse's SparseTensor"),
        (lambda ts: ones(ts)(tensor(ts, torch.ones(2, 1), [0] * 4)), "2 rows but coords has 1"),
        (lambda ts: ones(ts)(tensor(ts, torch.ones(1, 2), [0] * 4)), "input channels"),
        (lambda ts: ones(ts, 1)(tensor(ts, torch.ones(1, 2), [0] * 4)), r"\(N, C_in\)"),
        (lambda ts: ones(ts)(ts.SparseTensor(torch.ones(1, 1), torch.ones(1, 4))), "int"),
        (lambda ts: ones(ts)(ts.SparseTensor(torch.ones(1, 1), torch.ones(1, 3).int())), "N, 4"),
        (lambda ts: ones(ts, (3, 3)), "one int or 3"),
        (lambda ts: ts.nn.functional.conv3d(line(ts, [0], [1]), torch.ones(8, 1, 1), 3), "27"),
        (lambda ts: ts.nn.functional.conv3d(line(ts, [0], [1]), torch.ones(27, 1), 3), "taps"),
    ],
)
def test_mistakes_are_named(ts, mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(ts)
