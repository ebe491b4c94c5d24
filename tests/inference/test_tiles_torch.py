"""`apply_in_tiles` with PyTorch's own tools."""

import pytest
import torch

from sparse3d.compat import minkowski, spconv
from support.frontends import front_end
from support.processes import ROOT
from support.ranks.launching import torchrun
from support.tiling import assert_same, check_tiles, module, scene, terrain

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


MOVES = {
    "index": lambda feats, rows: feats[rows],
    "index and slice": lambda feats, rows: feats[rows, :],
    "index_select": lambda feats, rows: torch.index_select(feats, dim=0, index=rows),
    "gather": lambda feats, rows: feats.gather(0, rows[:, None].expand(-1, 4)),
    "index_add": lambda feats, rows: torch.zeros_like(feats).index_add_(0, rows, feats),
    "scatter": lambda feats, rows: feats.scatter(-2, rows[:, None].expand(-1, 4), feats),
}


@pytest.mark.parametrize("name", MOVES)
def test_rows_moved_by_index_are_refused_though_no_test_shows_a_difference(name):
    def run(_, x):
        return x.replace(MOVES[name](x.feats, torch.arange(len(x.feats))))

    model = module(fe, lambda m, x: m.mixer(x), mixer=module(fe, run))
    with pytest.raises(ValueError, match=r"Layer 'mixer' \(Custom\) moves rows by index"):
        fe.apply_in_tiles(model, scene(fe, terrain(30)), 300)


def test_masks_channels_and_tables_may_be_indexed():
    table, channels = torch.randn(300, 4), torch.tensor([3, 2, 1, 0])  # As long as the trial.

    def run(x):
        feats = x.feats[:, channels].index_select(1, channels) + table[x.coords[:, 1].long()]
        feats = feats * feats.gather(-1, feats.argmax(1, True))
        return x.replace(feats[feats[:, 0] > 0], x.coords[feats[:, 0] > 0])

    check_tiles(fe, run, scene(fe, terrain(30)), 300)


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


def test_a_model_written_for_minkowski_engine_needs_a_halo():
    layer = minkowski.MinkowskiConvolution(4, 4, kernel_size=3, dimension=3)

    def run(m, x):
        return m.conv(minkowski.SparseTensor(x.feats, x.coords)).F

    model, x = module(fe, run, conv=layer), scene(fe, terrain(20))
    with pytest.raises(ValueError, match=r"Layer 'conv' \(MinkowskiConvolution\) convolves"):
        fe.apply_in_tiles(model, x, 300)
    check_tiles(fe, model, x, 300, halo=1)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="needs PyTorch 2.6")
def test_a_compiled_model():
    model, x = fe.SparseConv3d(4, 4, 3).eval(), scene(fe, terrain(20))
    assert_same(fe, fe.apply_in_tiles(torch.compile(model, backend="eager"), x, 300), model(x))


@pytest.mark.slow
def test_two_ranks_share_the_pieces():
    assert torchrun(ROOT / "tests/support/ranks/tiles_rank.py").count("agrees") == 2
