"""The spconv adapter: against the real library, and as real models treat it."""

import copy
import gc
import pickle
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from benchmarks.networks import ADAPTER as spconv
from benchmarks.spconv_networks import UNet
from sparse3d import use_backend
from sparse3d._arrays.framework import TORCH
from sparse3d._arrays.plan_ops import DevicePlanOps
from sparse3d.compat._spconv import sites, voxels
from sparse3d_shared._geometry.neighbours import NeighbourTable
from support.adapting import random_coords
from support.processes import run_python
from support.spconv_cases import (
    CASES,
    GENERATORS,
    case_input,
    line,
    ones,
    outcome,
    points,
    real_results,
    values,
)


@pytest.fixture
def searches(searches):
    """With no sites left alive by earlier tests, whose maps the adapter would reuse."""
    gc.collect()
    return searches


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["own weights", "our weights"])
@pytest.mark.parametrize("name", CASES)
def test_matches_real_spconv(name, weights):
    theirs = real_results()[weights][name]
    ours = outcome(spconv, name, theirs["state"])
    assert list(ours["state"]) == list(theirs["state"]) and len(ours["rows"][0])
    assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert ours["dense"].is_contiguous()


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(GENERATORS)))
def test_voxel_generators_match_real_spconv(number):
    settings, real = GENERATORS[number], real_results()
    ours = voxels.PointToVoxel(*settings).generate_voxel_with_id(torch.from_numpy(points()))
    assert_close(ours, real["voxels"][number], atol=0, rtol=0)
    parts = voxels.Point2VoxelCPU3d(*settings).point_to_voxel(voxels.from_numpy(points()))
    ours = [torch.from_numpy(part.numpy()) for part in parts]
    assert_close(ours, real["cpu voxels"][number], atol=0, rtol=0)


def test_voxel_generator_edges():
    generator = voxels.PointToVoxel([1, 1, 1], [0, 0, 0, 2, 2, 2], 3, 5, 3)
    assert [len(part) for part in generator(torch.zeros(0, 3))] == [0, 0, 0]
    cloud = torch.tensor([[1, 0, 0], [float("nan"), 0, 0], [1.5, 0, 0], [2, 0, 0]])
    padded, cells, counts, ids = generator.generate_voxel_with_id(cloud, empty_mean=True)
    assert padded[0, :, 0].tolist() == [1, 1.5, 1.25] and counts.tolist() == [2]
    assert cells.tolist() == [[0, 0, 1]] and ids.tolist() == [0, -1, 0, -1]
    gathered = voxels.gather_features_by_pc_voxel_id(torch.tensor([[7.0]]), ids, -1)
    assert gathered.flatten().tolist() == [7, -1, 7, -1]
    with pytest.raises(ValueError, match=r"shape \(N, 3\)"):
        generator(torch.zeros(2, 4))


@given(st.integers(2, 3), st.integers(1, 3), st.integers(0, 1), st.integers(0, 99))
def test_gradients_in_eval_mode_match_dense_convolution(kernel, stride, padding, seed):
    indices = torch.from_numpy(random_coords(seed, 30, (5, 4, 6)))
    features = torch.randn(30, 2, dtype=torch.float64, requires_grad=True)
    down = spconv.SparseConv3d(2, 3, kernel, stride, padding, bias=False, indice_key=0).double()
    up = spconv.SparseInverseConv3d(3, 4, kernel, 0).double()
    x = spconv.SparseConvTensor(features, indices, (5, 4, 6), 2)
    ours = up.eval()(down.eval()(x)).features
    coarse = torch.conv3d(x.dense(), down.weight.movedim(-1, 1), None, stride, padding)
    fine = torch.conv_transpose3d(coarse, up.weight.permute(4, 0, 1, 2, 3), None, stride)
    fine = torch.nn.functional.pad(fine, (-padding, 4) * 3).movedim(1, -1)
    dense = fine[tuple(indices.T)] + up.bias
    leaves = features, down.weight, up.weight, up.bias
    assert_close(ours, dense)
    assert_close(*(torch.autograd.grad(out.square().sum(), leaves) for out in (ours, dense)))


def test_maps_are_reused_whenever_the_sites_are_equal(searches):
    layer = ones("SubMConv3d", 3)
    x = layer(layer(line([0, 1, 2], [1, 2, 4])))
    x = spconv.SparseConvTensor(x.features, x.indices.clone(), np.array([8, 2, 2]), 1)
    x = layer(x)
    features, indices = x.features.detach(), x.indices
    del x
    out = layer(spconv.SparseConvTensor(features, indices, [8, 2, 2], torch.tensor(1)))
    assert values(out) == [65, 94, 68] and len(searches) == 1


def test_a_network_builds_each_map_once_and_frees_it(searches):
    network, before = UNet(spconv, 3, widths=(4, 4, 4)), len(sites._live)
    gc.disable()
    try:
        network(case_input(spconv, 3)).features.sum().backward()
        assert len(sites._live) == before
    finally:
        gc.enable()
    assert sorted(geometry.kernel[0] for geometry in searches) == [2, 2, 3, 3, 3, 5]


def test_held_indices_keep_only_a_few_maps():
    held = [ones("SubMConv3d", 3)(line([n], [1], 50)).indices for n in range(50)]
    assert len(sites.candidates(1)) <= sites._KEPT < len(held)


@pytest.mark.parametrize("edit", ["in place", "through numpy", "assigned"])
@pytest.mark.parametrize("inference", [False, True])
def test_edited_indices_never_meet_a_stale_map(edit, inference):
    layer = ones("SubMConv3d", 3, indice_key=7)
    with torch.inference_mode(inference):
        x = layer(ones("SparseConv3d", 2, 2)(line([0, 2, 4], [1, 2, 4], 16)))
        assert values(x) == [3, 7, 6]
        if edit == "in place":
            x.indices[:, 1:] *= 2
        elif edit == "through numpy":
            x.indices.numpy()[:, 1] *= 2
        else:
            x.indices = x.indices * 2
        assert values(layer(x)) == [3, 7, 6]
        x = x.replace_feature(torch.cat([x.features, torch.ones(1, 1)]))
        with pytest.raises(ValueError, match="4 rows but indices has 3"):
            layer(x)
        x.indices = torch.cat([x.indices, torch.tensor([[0, 1, 0, 0]], dtype=torch.int32)])
        assert values(layer(x)) == [4, 8, 6, 11]


def test_planning_on_a_device_gives_the_same(monkeypatch):
    """Runs what a GPU would, with edits seen by version, on CPU tensors."""
    names = "U-Net", "detector", "random 7", "random 8", "pool and inverse"
    expected = [outcome(spconv, name) for name in names]
    monkeypatch.setattr(type(TORCH), "plan_ops", lambda self, like: DevicePlanOps(like.device))
    monkeypatch.setattr(type(TORCH), "version", lambda self, coords: coords._version)
    planners, between = set(), NeighbourTable.between

    def noted(sources, *rest):
        planners.add(type(sources.ops))
        return between(sources, *rest)

    monkeypatch.setattr(NeighbourTable, "between", noted)
    with use_backend("portable"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "indices has duplicate")
        assert_close([outcome(spconv, name) for name in names], expected, atol=1e-4, rtol=0)
        assert planners == {DevicePlanOps}
        layer = ones("SubMConv3d", 3)
        for inference in (False, True):
            with torch.inference_mode(inference):
                x = layer(line([0, 1, 2], [1, 2, 4]))
                x.indices[2:, 1] -= 2
                assert values(layer(x)) == [10, 16, 13]


def test_an_inverse_layer_follows_the_indices_as_they_are_now():
    x = line([4, 0, 1], [4, 1, 2])
    coarse, up = ones("SparseConv3d", 2, 2, indice_key=0)(x), ones("SparseInverseConv3d", 2, 0)
    assert x.indice_dict == {} and list(coarse.indice_dict) == [0]
    x.indices[0, 1] = 6
    assert up(coarse).indices[:, 1].tolist() == [4, 0, 1] and values(up(coarse)) == [4, 3, 3]
    for duplicate in (copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        detached = coarse.replace_feature(coarse.features.detach())
        assert values(duplicate(up)(duplicate(detached))) == [4, 3, 3]
    coarse.indices[:, 1] = torch.tensor([2, 1])
    assert values(up(coarse)) == [3, 0, 0]


def test_spconv_s_bugs_are_absent():
    x = line([0, 1, 4], [-3, -1, -2])
    assert values(spconv.SparseMaxPool3d(2)(x)) == [-1, -2]
    assert values(spconv.SparseAvgPool3d(2)(x)) == [-2, -2]
    assert spconv.SparseGlobalMaxPool()(x).tolist() == [[-1]]
    assert spconv.SparseGlobalAvgPool()(x).tolist() == [[-2]]
    x.indices = x.indices.T.contiguous().T.long()
    with torch.autocast("cpu", torch.bfloat16):
        out = ones("SubMConv3d", 1)(ones("SubMConv3d", 3)(x))
    assert out.features.dtype == torch.bfloat16 and values(out) == [-4, -4, -2]
    layers = spconv.SparseConv3d(1, 2, 2, 2), torch.nn.BatchNorm1d(2), spconv.ToDense()
    assert_close(spconv.SparseSequential(*layers)(line([], [])), torch.zeros(1, 2, 4, 1, 1))


@pytest.mark.slow
def test_a_compiled_model_follows_its_input():
    layers = ones("SubMConv3d", 3), torch.nn.ReLU(), spconv.SparseMaxPool3d(2), spconv.ToDense()
    model = spconv.SparseSequential(*layers)

    def run(features, indices):
        return model(spconv.SparseConvTensor(features, indices, [8, 2, 2], 1)).flatten()

    compiled = torch.compile(run, backend="eager")
    for xs, expected in ([0, 1, 2], [7, 6, 0, 0]), ([0, 2, 7], [1, 2, 0, 4]):
        x = line(xs, [1, 2, 4])
        assert compiled(x.features, x.indices).tolist() == expected


def test_tensor_operations():
    x = line([0, 3], [1, 2])
    assert values(x + x) == values(spconv.AddTable()([x, x])) == [2, 4]
    assert values(x.minus()) == [-1, -2] and x.spatial_size == 32 and x.sparity == 1 / 16
    assert x.select_by_index(torch.tensor([1])).indices.tolist() == [[0, 3, 0, 0]]
    rebuilt = spconv.SparseConvTensor.from_dense(x.dense(channels_first=False))
    assert values(rebuilt) == [1, 2] and torch.equal(rebuilt.indices, x.indices)


def after(first, second):
    return lambda: second(first(line([0, 1], [1, 2])))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: setattr(line([0], [1]), "features", None), "replace_feature"),
        (lambda: ones("SubMConv3d", 2), "must be odd"),
        (lambda: ones("SubMConv3d", 3, groups=2), "groups"),
        (lambda: ones("SubMConv2d", (3, 3, 3)), "one int or 2"),
        (lambda: ones("SubMConv2d", 3)(line([0], [1])), "is 2D"),
        (lambda: ones("SubMConv3d", 3)(line([8], [1])), "outside the declared spatial_shape"),
        (lambda: ones("SubMConv3d", 3)(torch.ones(1, 1)), "must be a SparseConvTensor"),
        (lambda: spconv.SubMConv3d(2, 2, 1)(line([0], [1])), r"shape \(N, 2\)"),
        (lambda: spconv.SparseConvTensor(torch.ones(1, 1), torch.ones(1, 4), [2] * 3, 1), "int"),
        (after(*[ones("SparseConv3d", 3, 1, 1, indice_key=0)] * 2), "already names a strided"),
        (after(*[ones("SubMConv3d", k, indice_key=0) for k in (3, 5)]), "equal kernel"),
        (
            after(ones("SubMConv3d", 3, indice_key=0), ones("SparseInverseConv3d", 3, 0)),
            "earlier regular convolution",
        ),
        (
            after(ones("SparseConv3d", 2, 2, indice_key=0), ones("SparseInverseConv3d", 3, 0)),
            "kernel_size must be that of",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


@pytest.mark.slow
@pytest.mark.parametrize("absent", [[], ["spconv", "cumm"]], ids=["installed", "absent"])
def test_install_serves_the_names_that_detectors_set_up_with(absent):
    script = """
        import numpy as np, sparse3d.compat
        assert not any("sparse3d" in type(f).__module__ for f in sys.meta_path)
        sparse3d.compat.install("spconv")
        import spconv
        sparse3d.compat.install("spconv")
        assert float(spconv.__version__[2:]) >= 2.2
        spconv.constants.SPCONV_USE_DIRECT_TABLE = False
        import spconv.pytorch as spconv, cumm.tensorview as tv
        from spconv.core import ConvAlgo
        from spconv.pytorch.utils import PointToVoxel
        from spconv.utils import Point2VoxelCPU3d
        layer = spconv.SubMConv3d(1, 1, 3, algo=ConvAlgo.MaskImplicitGemm)
        assert isinstance(layer, spconv.conv.SparseConvolution) and layer.kernel_size == [3, 3, 3]
        assert spconv.modules.is_spconv_module(layer)
        assert not spconv.modules.is_spconv_module(spconv.Identity())
        assert "replace_feature" in dir(spconv.SparseConvTensor)
        generator = Point2VoxelCPU3d(
            vsize_xyz=[1, 1, 1], coors_range_xyz=np.float32([0, 0, 0, 4, 4, 4]),
            num_point_features=3, max_num_points_per_voxel=2, max_num_voxels=9,
        )
        cells = generator.point_to_voxel(tv.from_numpy(np.float32([[1, 2, 3]])))[1]
        print(type(layer).__module__, cells.numpy().tolist())
    """
    output = run_python(script, absent=absent)
    assert output == "sparse3d.compat.spconv [[3, 2, 1]]"
