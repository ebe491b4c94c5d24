"""`apply_in_tiles` refuses what tiles would get wrong."""

import re
import sys

import numpy as np
import pytest

from support.tiling import assert_same, check_tiles, module, scene, terrain, tiled


def around(fe, layer):
    """A model with `layer` at the path 'body.1'."""
    body = fe.SparseSequential(fe.SparseConv3d(4, 4, 3), layer, fe.SparseReLU())
    return module(fe, lambda m, x: m.body(x), body=body)


def by_hand(fe, run):
    return module(fe, lambda m, x: run(x), marker=fe.SparseReLU())


def gated(fe):
    return module(fe, lambda m, x: x * m.pool(x), pool=fe.SparseGlobalAvgPool())


WHOLE_SAMPLE = {
    "group norm": (lambda fe: fe.SparseGroupNorm(2, 4), r"body.1' \(\w*SparseGroupNorm\) norm"),
    "instance norm": (lambda fe: fe.SparseInstanceNorm(4), r"body.1' \(\w*InstanceNorm\) norm"),
    "attention": (lambda fe: fe.SparseMultiHeadAttention(4, 1), r"body.1' \(\w*Attention\) att"),
    "pooling": (gated, r"body.1.pool' \(\w*GlobalAvgPool\) pools"),
    "batch statistics": (
        lambda fe: fe.SparseBatchNorm(4, track_running_stats=False),
        r"body.1.bn' \(\w*BatchNorm\w*\) reads",
    ),
}
BY_HAND = {
    "mean method": lambda fe, x: x - x.mean(1, True),
    "dense": lambda fe, x: x + x.to_dense().sum(),
    "lookup": lambda fe, x: x.replace(x.feats[fe.sparse_lookup(x, x.coords)]),
    "mean": lambda fe, x: x.replace(x.feats - x.feats.mean(0)),
    "faint mean": lambda fe, x: x.replace(x.feats - 0.01 * x.feats.mean(0)),
    "maximum": lambda fe, x: x.replace(x.feats / abs(x.feats).max()),
    "count": lambda fe, x: x * (1000 / x.feats.shape[0]),
    "running sum": lambda fe, x: x.replace(fe.xp.cumsum(x.feats, 0)),
    "bounds": lambda fe, x: x + x.coords.max(),
    "shape": lambda fe, x: x + x.spatial_shape[0],
    "top rows": lambda fe, x: fe.sparse_prune(x, x.feats[:, 0] > x.feats[:, 0].mean()),
}


@pytest.mark.parametrize("name", WHOLE_SAMPLE)
def test_a_whole_sample_layer_is_named(fe, name):
    make, message = WHOLE_SAMPLE[name]
    model, x = around(fe, make(fe)), scene(fe, terrain(20))
    for max_voxels in (300, 10**6):
        with pytest.raises(ValueError, match=f"Layer '{message}.*halo="):
            fe.apply_in_tiles(model, x, max_voxels)


@pytest.mark.parametrize("name", BY_HAND)
def test_a_layer_that_mixes_rows_by_hand_is_named(fe, name):
    model = around(fe, by_hand(fe, lambda x: BY_HAND[name](fe, x)))
    with pytest.raises(ValueError, match=r"Layer 'body.1' \(Custom\).*halo="):
        fe.apply_in_tiles(model, scene(fe, terrain(20, low=0)), 300)


def test_the_layer_after_the_culprit_is_not_blamed(fe):
    def run(m, x):
        return m.after(m.relu(x.replace(x.feats - x.feats.mean(0))))

    block = module(fe, run, relu=fe.SparseReLU(), after=fe.SparseConv3d(4, 4, 3))
    with pytest.raises(ValueError, match=r"Layer 'body.1' \(Custom\)"):
        fe.apply_in_tiles(around(fe, block), scene(fe, terrain(20)), 300)


def test_what_the_trial_misses_shows_where_pieces_meet(fe):
    def far_from_the_corner(x):
        return x.replace(x.feats - x.feats.mean(0) * (x.coords[:, 1:2] > 25))

    with pytest.raises(ValueError, match="two pieces differ where they meet"):
        fe.apply_in_tiles(far_from_the_corner, scene(fe, terrain(40, low=0)), 300)


def test_sites_moved_by_hand(fe):
    def moved(x):
        return x.replace(x.feats, x.coords + fe.array([0, 5, 0, 0], "int32"))

    with pytest.raises(ValueError, match="sites that no layer made"):
        fe.apply_in_tiles(moved, scene(fe, terrain(20)), 300)


def test_fixed_targets(fe):
    x, layer = scene(fe, terrain(20)), fe.SparseConv3d(4, 4, 3).eval()
    with pytest.raises(ValueError, match="sites that no layer made"):
        fe.apply_in_tiles(lambda piece: layer(piece, onto=x), x, 300)


def test_layers_that_only_some_pieces_run(fe):
    layer = fe.SparseConv3d(4, 4, 3).eval()
    with pytest.raises(ValueError, match="other layers on some pieces"):
        model = lambda x: layer(x) if x.feats.shape[0] > 1600 else x  # noqa: E731
        fe.apply_in_tiles(model, scene(fe, terrain(56)), 3000)


def test_an_extent_taken_from_the_sites_is_refused_only_if_it_clips(fe):
    layer, x = fe.SparseConv3d(4, 4, 3, 2).eval(), scene(fe, terrain(30, low=0))

    def bounded(spare, x):
        extent = fe.numpy(x.coords).max(0)[1:] + spare
        return layer(fe.SparseTensor(x.feats, x.coords, spatial_shape=extent))

    check_tiles(fe, lambda x: bounded(9, x), x, 400)
    with pytest.raises(ValueError, match="clips sites"):
        fe.apply_in_tiles(lambda x: bounded(1, x), x, 400)


def test_a_halo_accepts_an_approximation(fe):
    model = around(fe, fe.SparseGroupNorm(1, 4))
    x = scene(fe, terrain(40))
    error = np.subtract(fe.list(tiled(fe, model, x, 1000, halo=1)[0]), fe.list(model(x)))
    assert 1e-5 < abs(error).max() < 0.3
    # Samples that fit stay whole.
    check_tiles(fe, model, scene(fe, terrain(20, samples=3)), 600, halo=(1, 1, 0))


def test_a_halo_that_covers_the_reach_is_exact(fe):
    model = around(fe, fe.SparseConv3d(4, 4, 2, 2))
    check_tiles(fe, model, scene(fe, terrain(30)), 300, halo=1)


@pytest.mark.parametrize("halo", [None, 4])
def test_a_result_for_each_sample_cannot_be_joined(fe, halo):
    with pytest.raises(ValueError, match="GlobalMaxPool" if halo is None else r"shape \(1, 4\)"):
        fe.apply_in_tiles(fe.SparseGlobalMaxPool().eval(), scene(fe, terrain(20)), 300, halo=halo)


def test_too_few_voxels_says_how_many_are_needed(fe):
    model, x = fe.SparseConv3d(4, 4, 5, 4).eval(), scene(fe, terrain(20))
    with pytest.raises(ValueError, match=r"got 20\. .* holds \d+ voxels") as caught:
        fe.apply_in_tiles(model, x, 20)
    needed = int(re.search(r"needs max_voxels=(\d+)", str(caught.value))[1])
    assert_same(fe, tiled(fe, model, x, needed)[0], model(x))
    with pytest.raises(ValueError, match="needs max_voxels"):
        fe.apply_in_tiles(model, x, int(needed / 1.3))


def test_training_mode_is_refused_before_statistics_change(fe):
    model, x = fe.SparseUNet(4, 3, (4,)), scene(fe, terrain(20))
    for wrapped in (model, lambda x: model(x)):
        with pytest.raises(ValueError, match=r"training mode.*eval\(\)"):
            fe.apply_in_tiles(wrapped, x, 300)
    assert not fe.state(model)["stem.norm.bn.running_mean"].any()


@pytest.mark.parametrize("halo", [None, 2])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_function_cannot_hide_a_batch_norm_in_training_mode(fe, halo, is_first):
    norm = fe.nn.BatchNorm(4) if fe.name == "mlx" else fe.xp.nn.BatchNorm1d(4)
    conv, hook = fe.SparseConv3d(4, 4, 3).eval(), sys.getprofile()

    def model(x):
        x = x if is_first else conv(x)
        return conv(x.replace(norm(x.feats)))

    with pytest.raises(ValueError, match=r"BatchNorm.*training mode"):
        fe.apply_in_tiles(model, scene(fe, terrain(20)), 300, halo=halo)
    assert not fe.numpy(norm.running_mean).any()
    assert sys.getprofile() is hook


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"max_voxels": 0}, ValueError),
        ({"max_voxels": 1e6}, TypeError),
        ({"halo": -1}, ValueError),
        ({"halo": (1, 2)}, ValueError),
        ({"model": None}, TypeError),
        ({"x": np.ones((3, 4))}, TypeError),
    ],
)
def test_bad_arguments(fe, change, error):
    arguments = {"model": abs, "x": scene(fe, terrain(5)), "max_voxels": 100} | change
    with pytest.raises(error, match=f"^{next(iter(change))} must"):
        fe.apply_in_tiles(**arguments)
