"""`apply_in_tiles` with PyTorch's own tools."""

import pytest
import torch

from sparse3d.compat import spconv
from support.frontends import front_end
from support.processes import ROOT
from support.ranks.launching import torchrun
from support.tiling import assert_same, check_tiles, scene, terrain

fe = front_end("torch")


def test_no_gradient_is_kept_and_the_scene_is_left_as_it_was():
    x = scene(fe, terrain(20))
    model = fe.SparseSequential(torch.nn.ReLU(inplace=True), fe.SparseConv3d(4, 4, 3)).eval()
    before = x.feats.requires_grad_().detach().clone()
    result = fe.apply_in_tiles(model, x, 300)
    assert torch.equal(x.feats, before) and not result.feats.requires_grad
    assert_same(fe, result, model(x.replace(before)))


def test_inference_mode_and_autocast():
    model, x = fe.SparseUNet(4, 3, (4, 8)).eval(), scene(fe, terrain(56))
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        actual, expected = fe.apply_in_tiles(model, x, 2500).feats, model(x).feats
    torch.testing.assert_close(actual, expected)


def test_a_model_written_for_spconv():
    model = spconv.SparseSequential(
        spconv.SubMConv3d(4, 4, 3, indice_key="fine"),
        spconv.SparseConv3d(4, 4, 3, 2, 1, indice_key="down"),
        torch.nn.BatchNorm1d(4),
        spconv.SubMConv3d(4, 4, 3, indice_key="coarse"),
        spconv.SparseInverseConv3d(4, 4, 3, indice_key="down"),
        spconv.SparseMaxPool3d(2, 2),
    ).eval()

    def run(x):
        out = model(spconv.SparseConvTensor(x.feats, x.coords, x.spatial_shape, len(x)))
        return fe.SparseTensor(out.features, out.indices, spatial_shape=out.spatial_shape)

    check_tiles(fe, run, scene(fe, terrain(41, low=0), spatial_shape=(41, 41, 9)), 900)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="needs PyTorch 2.6")
def test_a_compiled_model():
    model, x = fe.SparseConv3d(4, 4, 3).eval(), scene(fe, terrain(20))
    assert_same(fe, fe.apply_in_tiles(torch.compile(model, backend="eager"), x, 300), model(x))


@pytest.mark.slow
def test_two_ranks_share_the_pieces():
    assert torchrun(ROOT / "tests/support/ranks/tiles_rank.py").count("agrees") == 2
