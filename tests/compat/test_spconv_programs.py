"""The adapter accepts and refuses what spconv does, and follows its settings."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from benchmarks.networks import ADAPTER
from sparse3d.compat._spconv import convolution, voxels
from sparse3d.compat._spconv.activation import Activation
from support.processes import run_python
from support.spconv_cases import line, ones, values
from support.spconv_programs import ACCEPTED, REFUSED, assigned, kit, real_results, result

KIT = kit(SimpleNamespace(**vars(ADAPTER), conv=convolution), voxels, Activation)


@pytest.mark.slow
@pytest.mark.parametrize("name", ACCEPTED)
def test_what_spconv_accepts_gives_its_result(name):
    assert_close(result(ACCEPTED[name], KIT), real_results()[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSED)
def test_spconv_refuses_the_mistake(name):
    assert name in real_results()


# The first release ran these and was right, so they keep working: with these shapes.
KEPT = {
    "AddTable: nothing": (4, 1),
    "JoinTable: nothing": (4, 1),
    "JoinTable: channels": (4, 3),
    "a number added": (4, 1),
    "no samples": (0, 1),
    "features replaced by a vector": (4,),
    "a key for two levels": None,
    "a key for grown sites": None,
    "an inverse of fewer rows": (4, 1),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_mistake_with_a_right_result_only_warns(name):
    with pytest.warns(UserWarning, match="spconv refuses this"):
        out = REFUSED[name](KIT)
    assert getattr(out, "features", out).shape == (KEPT[name] or (len(out.indices), 1))


def test_integer_points_only_warn():
    generate = voxels.PointToVoxel([1, 1, 1], [0, 0, 0, 6, 6, 6], 3, 10, 2)
    points = torch.tensor([[1, 2, 3], [1, 2, 3], [5, 0, 0]])
    with pytest.warns(UserWarning, match="spconv refuses this"):
        assert_close(generate(points), generate(points.float()))


@pytest.mark.parametrize("kind", ["SparseConv3d", "SparseConvTranspose3d", "SparseMaxPool3d"])
def test_a_size_may_be_assigned_as_one_int(kind):
    channels = () if "Pool" in kind else (1, 1)
    x, layer = line([0, 1, 4], [1, 2, 4]), getattr(ADAPTER, kind)(*channels, 3, 2, 1)
    expected = values(layer(x))
    assigned(layer, kernel_size=3, stride=2, padding=1, dilation=1, output_padding=0)
    assert values(layer(x)) == expected


def test_a_submanifold_pool_is_refused():
    with pytest.raises(ValueError, match="subm"):
        assigned(ADAPTER.SparseMaxPool3d(3), subm=True)(line([0], [1]))


@pytest.mark.parametrize(
    "name", [name for name in REFUSED if name not in (*KEPT, "integer points")]
)
def test_the_adapter_refuses_the_mistake(name):
    # PyTorch's own errors come from loading a state dict and from indexing.
    own = {"a voxel count that a pool lacks": RuntimeError, "a voxel id past the end": IndexError}
    with pytest.raises(own.get(name, (TypeError, ValueError))):
        REFUSED[name](KIT)


@pytest.mark.slow
def test_tensors_with_keys_reach_spawned_workers():
    coarse = ones("SparseConv3d", 2, 2, indice_key="a")(line([0, 1, 4], [1, 2, 4]))
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "timeout": 120}
    (x,) = DataLoader([coarse.replace_feature(coarse.features.detach())], None, **options)
    assert values(ones("SparseInverseConv3d", 2, "a")(x)) == [3, 3, 4]


def test_an_inverse_layer_undoes_a_transposed_one():
    fine = ones("SparseConvTranspose3d", 2, 2, indice_key=0)(line([0, 1], [1, 2]))
    assert values(ones("SparseInverseConv3d", 2, 0)(fine)) == [8, 16]


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        (Activation.ReLU, torch.relu),
        (Activation.Sigmoid, torch.sigmoid),
        (Activation.LeakyReLU, lambda x: torch.nn.functional.leaky_relu(x, 0.25)),
    ],
)
@pytest.mark.parametrize("kind", ["SubMConv3d", "SparseConv3d", "SparseConvTranspose3d"])
def test_a_fused_activation_follows_the_bias(kind, activation, function):
    """Real spconv fuses only on a GPU."""
    x, layer = line([0, 4], [-30, 30]), getattr(ADAPTER, kind)(1, 4, 3, padding=1).eval()
    plain = layer(x)
    layer = pickle.loads(pickle.dumps(assigned(layer, act_type=activation, act_alpha=0.25)))
    assert_close(layer(x).features, function(plain.features))
    assert_close(layer(x, plain).features, function(function(plain.features) + plain.features))


def test_what_a_1x1_layer_ignores_is_reported():
    x, layer = line([0], [-3]), ones("SubMConv3d", 1).eval()
    with pytest.warns(UserWarning, match="ignores add_input"):
        layer(x, x)
    with pytest.warns(UserWarning, match="ignores act_type"):
        assigned(layer, act_type=Activation.ReLU)(x)


def test_another_saved_layout_is_refused(monkeypatch):
    layer = ADAPTER.SubMConv3d(3, 3, 3)  # Every layout has this shape.
    monkeypatch.setenv("SPCONV_SAVED_WEIGHT_LAYOUT", "RSCK")
    with pytest.raises(RuntimeError, match="permute weight"):
        layer.load_state_dict(layer.state_dict(), strict=False)


@pytest.mark.slow
@pytest.mark.parametrize("cumm", ["real", "provided"])
def test_either_cumm_names_the_activation(cumm):
    if cumm == "real":
        real_results()
    script = f"""
        import sparse3d.compat
        {"import cumm.tensorview" * (cumm == "real")}
        sparse3d.compat.install("spconv")
        from cumm import tensorview as tv
        from support.spconv_cases import line, ones, values
        layer = ones("SubMConv3d", 3).eval()
        layer.act_type = tv.gemm.Activation.ReLU
        print(values(layer(line([0], [-3]))))
    """
    assert run_python(script) == "[0.0]"


def test_a_stored_key_is_checked():
    record = ones("SparseConv3d", 2, 2, indice_key="a")(line([0], [1])).indice_dict["a"]
    state = record.__getstate__()
    state["window"] = (2, 2, 2), (0, 2, 2), (0, 0, 0), (1, 1, 1)
    with pytest.raises(ValueError, match="stride"):
        object.__new__(type(record)).__setstate__(state)
