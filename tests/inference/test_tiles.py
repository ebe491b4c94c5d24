"""`apply_in_tiles` gives what one whole pass does."""

import re
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from support.tiling import assert_same, check_tiles, module, scene, terrain, tiled


def chain(fe, *layers):
    return fe.SparseSequential(*layers).eval()


def conv(fe, *args, **kwargs):
    return fe.SparseConv3d(4, 4, *args, **kwargs)


def pruned(fe, x):
    return fe.sparse_prune(x, x.feats[:, 0] > 0)


def subdividing(fe):
    def run(m, x):
        for _ in range(2):
            x = m.conv(x)
            x = m.up(x, fe.xp.concatenate([x.feats, -x.feats], 1) > 0.2)
        return x

    return module(fe, run, conv=conv(fe, 3), up=fe.SparseUpsample(2))


def functional(fe):
    weight = fe.array(np.random.default_rng(0).normal(size=(4, 3, 3, 3, 4)) / 8, "float32")
    return lambda x: x + fe.sparse_conv3d(fe.sparse_conv3d(x, weight, dilation=2), weight)


def rebuilding(fe):
    def run(m, x):
        coarse = m.down(x)
        return m.conv(fe.SparseTensor(fe.xp.tanh(coarse.feats), coarse.coords, (len(x),)))

    return module(fe, run, down=conv(fe, 2, 2), conv=conv(fe, 3))


def onto_a_skip(fe):
    def run(m, x):
        return m.up(m.conv(pruned(fe, m.down(x))), onto=x) + x

    up = fe.SparseInverseConv3d(4, 4, 3, 2)
    return module(fe, run, down=conv(fe, 3, 2), conv=conv(fe, 3), up=up)


def windows(fe, shift):
    options = {"attn_mode": "windowed", "window_size": 4, "shift_window": shift}
    return fe.SparseMultiHeadAttention(4, 1, **options)


MODELS = {
    "row by row": lambda fe: chain(fe, fe.SparseLinear(4, 3), fe.SparseBatchNorm(3)),
    "U-Net": lambda fe: fe.SparseUNet(4, 3, (4, 8)).eval(),
    "even kernels": lambda fe: chain(fe, conv(fe, 2), fe.SparseInverseConv3d(4, 4, (4, 2, 1))),
    "functional": functional,
    "strided": lambda fe: chain(fe, conv(fe, 3, 2), conv(fe, 3), conv(fe, (1, 3, 2), (3, 1, 2))),
    "growing": lambda fe: chain(fe, conv(fe, 3, padding=0), conv(fe, 3, padding=3)),
    "transposed": lambda fe: chain(fe, fe.SparseConvTranspose3d(4, 4, 3, 2), conv(fe, 3)),
    "pooled and back": lambda fe: chain(
        fe,
        fe.SparseMaxPool3d(3, 2),
        fe.SparseAvgPool3d(3, 1, None),
        fe.SparseInverseConv3d(4, 4, 3, 2),
    ),
    "resampled": lambda fe: chain(fe, fe.SparseDownsample(3), conv(fe, 3), fe.SparseUpsample(3)),
    "folded": lambda fe: chain(
        fe, fe.SparseSpatial2Channel(), fe.SparseConv3d(32, 32, 3), fe.SparseChannel2Spatial()
    ),
    "collapsed": lambda fe: chain(
        fe, conv(fe, 3), fe.SparseCollapse(0), fe.SparseConv2d(4, 4, 3, 2)
    ),
    "pruned": lambda fe: module(
        fe, lambda m, x: m.b(pruned(fe, m.a(x))), a=conv(fe, 3), b=conv(fe, 3)
    ),
    "sorted": lambda fe: module(fe, lambda m, x: m.a(fe.sparse_sort(x)), a=conv(fe, 3)),
    "joined": lambda fe: module(
        fe, lambda m, x: fe.sparse_add(m.a(x), x), a=conv(fe, 2, padding=0)
    ),
    "subdivided": subdividing,
    "rebuilt": rebuilding,
    "onto a skip": onto_a_skip,
    "shifted windows": lambda fe: chain(fe, windows(fe, 0), windows(fe, 2)),
    "plain array": lambda fe: module(fe, lambda m, x: m.a(x).feats * 2, a=conv(fe, 5)),
    "by position": lambda fe: module(
        fe, lambda m, x: m.a(x * (x.coords[:, 1:2] / 9)), a=conv(fe, 3)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_tiles_equal_one_pass(fe, name):
    coords = terrain(56 if name == "U-Net" else 30, samples=2)
    check_tiles(fe, MODELS[name](fe), scene(fe, coords, shape=(3,)), len(coords) // 3)


LAYERS = st.tuples(
    st.sampled_from(["covering", "minkowski", "transposed", "undone"]),
    *(st.integers(1, 3) for _ in ("kernel", "stride", "dilation")),
    st.none() | st.integers(0, 3),
)


@settings(max_examples=20)
@given(st.lists(LAYERS, min_size=1, max_size=4), st.integers(0, 99), st.booleans())
def test_any_chain_at_the_bound_that_an_error_advises(fe, settings, seed, has_extent):
    layers, undoing = [], []
    for kind, kernel, stride, dilation, padding in settings:
        if kind in ("transposed", "undone"):
            layers.append(fe.SparseConvTranspose1d(4, 4, kernel, stride, dilation, padding))
        else:
            layers.append(fe.SparseConv1d(4, 4, kernel, stride, dilation, padding, site_rule=kind))
        if stride > 1:
            undoing.append(fe.SparseInverseConv1d(4, 4, kernel, stride, dilation))
        if stride == 1:
            undoing.clear()
        elif kind == "undone":
            layers += [undoing.pop() for _ in list(undoing)]
    rng = np.random.default_rng(seed)
    coords = rng.permutation(np.argwhere(rng.random((1, 150)) < 0.6)) - (0, 0 if has_extent else 70)
    model, x = chain(fe, *layers), scene(fe, coords, spatial_shape=150 if has_extent else None)
    try:
        result, _ = tiled(fe, model, x, 12)
    except ValueError as error:
        result, _ = tiled(fe, model, x, int(re.search(r"needs max_voxels=(\d+)", str(error))[1]))
    assert_same(fe, result, model(x))


def test_a_fused_model(fe):
    x = scene(fe, terrain(56))
    model = fe.fuse(fe.SparseUNet(4, 3, (4, 8)), x)
    check_tiles(fe, model, x, 2500)


def test_outputs_keep_their_containers(fe):
    Pair = namedtuple("Pair", "fine coarse")

    def run(m, x):
        return {"levels": Pair(m.a(x), [m.b(x)]), "labels": m.a(x).feats.argmax(1), "loss": None}

    model, x = module(fe, run, a=conv(fe, 3), b=conv(fe, 3, 2)), scene(fe, terrain(30))
    result, expected = tiled(fe, model, x, 400)[0], model(x)
    assert list(result) == list(expected) and result["loss"] is None
    assert_same(fe, result["labels"], expected["labels"])
    assert_same(fe, result["levels"].fine, expected["levels"].fine)
    assert_same(fe, result["levels"].coarse[0], expected["levels"].coarse[0])


def test_each_sample_keeps_its_own_context(fe):
    context = fe.array(np.random.default_rng(0).normal(size=(2, 5, 4)), "float32")
    attention = fe.SparseMultiHeadAttention(4, 1, type="cross").eval()
    x = scene(fe, terrain(20, samples=2))
    check_tiles(fe, lambda x: attention(x + context[:, 0], context), x, 200)


def test_far_apart_clusters_and_a_scale(fe):
    coords = np.concatenate([terrain(20, low=-(2**19)), terrain(20, low=2**19)])
    check_tiles(fe, MODELS["strided"](fe), scene(fe, coords, scale=(2, 2, 0.5)), 450)


@pytest.mark.parametrize("rows", [0, 1, 50])
def test_a_scene_that_fits(fe, rows):
    model, x = MODELS["U-Net"](fe), scene(fe, terrain(10)[:rows])
    assert_same(fe, fe.apply_in_tiles(model, x, max_voxels=50), model(x))


def test_halos_are_no_wider_than_the_receptive_field(fe):
    model = fe.SparseUNet(4, 3, (4, 4, 4), axes=1).eval()
    x = scene(fe, np.argwhere(np.ones((1, 3000))))
    trials, pieces = np.split(check_tiles(fe, model, x, 2000), [2])
    # Five kernels on the finest level, four on the next and two on the last, then whole cells.
    assert len(pieces) == 2 and 3000 + 2 * 21 <= sum(pieces) <= 3000 + 2 * 24
    assert max(trials) < 1100


def test_both_frameworks_agree(both):
    models = [MODELS["strided"](fe) for fe in both]
    both[1].load(models[1], both[0].state(models[0]))
    ours, theirs = (
        fe.numpy(fe.apply_in_tiles(model, scene(fe, terrain(30)), 500).feats)
        for fe, model in zip(both, models, strict=True)
    )
    assert_allclose(ours, theirs, 0, 1e-5)


def test_half_precision_is_not_taken_for_a_wider_reach(fe):
    model, x = MODELS["U-Net"](fe), scene(fe, terrain(56), dtype="float16")
    model.half() if fe.name == "torch" else model.set_dtype(fe.xp.float16)
    assert_allclose(fe.list(tiled(fe, model, x, 2500)[0]), fe.list(model(x)), 0, 2e-3)


def test_a_bar_is_shown_only_if_asked(fe, capsys):
    for progress in (False, True):
        fe.apply_in_tiles(MODELS["sorted"](fe), scene(fe, terrain(20)), 300, progress=progress)
        assert ("100%" in capsys.readouterr().err) == progress
