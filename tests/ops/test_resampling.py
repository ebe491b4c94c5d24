"""TRELLIS.2's four resampling layers."""

import copy
import gc
import json
import pickle
import weakref
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

from support.oracle import line, triple
from support.processes import ROOT
from support.row_oracle import DTYPES, awkward_sites, check_reduction, same_site

GOLDEN = ROOT / "tests" / "golden"
PAIRS = [("SparseDownsample", "SparseUpsample"), ("SparseSpatial2Channel", "SparseChannel2Spatial")]


@pytest.mark.parametrize(
    "case", ["downsample_mean", "downsample_max3", "spatial2channel", "upsample", "channel2spatial"]
)
def test_recorded_outputs(fe, backend, case):
    recipe = json.loads((GOLDEN / "trellis2.json").read_text())[case]
    arrays = load_file(GOLDEN / "trellis2.safetensors")
    x = fe.sparse(arrays[f"{case}/feats"], arrays["coords"])
    extras = [x.replace(fe.array(arrays[f"{case}/{name}"])) for name in recipe["extra_inputs"]]
    y = getattr(fe, recipe["layer"])(**recipe["kwargs"])(x, *extras)
    assert_array_equal(fe.numpy(y.coords), arrays[f"{case}/out_coords"])
    assert_allclose(fe.numpy(y.feats), arrays[f"{case}/out_feats"], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("rows", "factor", "dtype"),
    [(0, 2, "float32"), (1, 1, "float32"), (90, (3, 1, 2), "float32")]
    + [(90, 2, dtype) for dtype in DTYPES],
)
def test_against_matrices(fe, backend, rows, factor, dtype):
    coords, sizes = awkward_sites(rows), np.array([1, *triple(factor)])
    parents = np.unique(coords // sizes, axis=0)
    slot_of = (coords % sizes)[:, 1:] @ np.cumprod(sizes)[:3]
    children = same_site(parents, coords // sizes)
    slots = children[:, None] & (slot_of == np.arange(sizes.prod())[:, None])
    flat_slots = slots.reshape(len(parents) * sizes.prod(), rows)
    x = fe.sparse(np.zeros(rows), coords, (4,))

    def on(tensor, name, *arguments, width=3):
        def layer(feats):
            feats = feats.reshape(tensor.feats.shape[0], int(width))
            y = getattr(fe, name)(factor, *arguments)(tensor.replace(feats))
            assert len(y) == 4
            assert_array_equal(fe.numpy(y.coords), parents if tensor is x else coords)
            return y.feats.reshape(y.feats.shape[0] * y.feats.shape[1] // 3, 3)

        return layer

    for mode in ("mean", "max"):
        check_reduction(fe, on(x, "SparseDownsample", mode), children, mode, dtype)
    check_reduction(fe, on(x, "SparseSpatial2Channel"), flat_slots, dtype=dtype)
    down, stacked = fe.SparseDownsample(factor)(x), fe.SparseSpatial2Channel(factor)(x)
    check_reduction(fe, on(down, "SparseUpsample"), children.T, dtype=dtype)
    to_space = on(stacked, "SparseChannel2Spatial", width=3 * sizes.prod())
    check_reduction(fe, to_space, flat_slots.T, dtype=dtype)
    for coarse in (down, stacked):
        assert_array_equal(fe.numpy(coarse.get_spatial_cache("subdivision")), slots.any(2))


@pytest.mark.parametrize(("down", "up"), PAIRS)
def test_a_pair_restores_the_sites_and_ignores_subdivision(fe, down, up):
    x = fe.sparse([1, 2, 3], line(4, 0, 1), spatial_shape=(5, 1, 1))
    x.register_spatial_cache("note", 7)
    coarse = getattr(fe, down)(2)(x)
    assert (tuple(coarse.spatial_shape), coarse._scale) == ((3, 1, 1), (2, 2, 2))
    assert fe.numpy(coarse.coords)[:, 1].tolist() == [0, 2]
    for each in (coarse, copy.deepcopy(coarse), pickle.loads(pickle.dumps(coarse))):
        y = getattr(fe, up)(2)(each, fe.array(np.zeros((2, 8), bool)))
        assert_array_equal(fe.numpy(y.coords), line(4, 0, 1))
        assert (tuple(y.spatial_shape), y._scale) == ((5, 1, 1), (1, 1, 1))
        assert y.get_spatial_cache("note") == 7


def test_the_other_kind_of_downsampling_yields_to_subdivision(fe):
    coarse = fe.SparseSpatial2Channel(2)(fe.sparse([1, 2], line(1, 0)))
    assert len(fe.SparseUpsample(2)(coarse, fe.array(np.ones((1, 8), bool))).feats) == 8
    assert_array_equal(fe.numpy(fe.SparseUpsample(2)(coarse).coords), line(1, 0))


def test_subdividing_makes_a_new_set_and_follows_edits_to_the_mask(fe, backend):
    x, up = fe.sparse([1, 2], line(3, -1), (2,)), fe.SparseUpsample(2)
    mask = fe.array(np.zeros((2, 8), bool))
    assert tuple(up(x, mask).feats.shape) == (0, 1)
    mask[0, 1] = mask[0, 4] = mask[1, 3] = True
    y = up(x, mask) + up(x, x.replace(mask))
    assert fe.numpy(y.coords).tolist() == [[0, 7, 0, 0], [0, 6, 0, 1], [0, -1, 1, 0]]
    assert (fe.list(y), len(y), y._scale) == ([2, 2, 4], 2, (Fraction(1, 2),) * 3)
    assert y.get_spatial_cache() == {}
    with pytest.raises(ValueError, match="no link"):
        fe.SparseInverseConv3d(1, 1, 2, 2)(y)
    declared = fe.sparse([1, 2], line(3, 0), spatial_shape=(4, 1, 2))
    assert tuple(up(declared, mask).spatial_shape) == (8, 2, 4)


def test_labels_and_extra_axes(fe):
    x = fe.sparse(np.arange(12).reshape(3, 2, 2) - 20, line(0, 1, 2), dtype="int32")
    for each in (x, x.float()):
        y = fe.SparseUpsample(2)(fe.SparseDownsample(2, "max")(each))
        assert y.dtype == each.dtype
        assert_array_equal(fe.numpy(y.feats), fe.numpy(x.feats)[[1, 1, 2]])


def test_sites_are_freed_without_the_cycle_collector(fe, backend):
    gc.disable()
    try:
        x = fe.sparse([1, 2], line(0, 1))
        y = fe.SparseUpsample(2)(fe.SparseDownsample(2)(x))
        held = [weakref.ref(value) for value in x._sites.cache.values() if hasattr(value, "cache")]
        held.append(weakref.ref(x._sites))
        del x, y
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("derivation", ["child", "grandchild", "union"])
def test_adding_a_tensor_to_its_descendant_makes_no_cycle(fe, derivation):
    same = fe.SparseDownsample(1)
    derive = {
        "child": same,
        "grandchild": lambda x: same(same(x)),
        "union": lambda x: fe.sparse_add(x, x),
    }[derivation]
    gc.disable()
    try:
        x = fe.sparse([1, 2], line(0, 1))
        y = derive(x) + x
        assert fe.list(y.feats) == ([3, 6] if derivation == "union" else [2, 4])
        cache = weakref.ref(y._sites.cache)
        del x, y
        assert cache() is None
    finally:
        gc.enable()


def test_editing_the_subdivision_entry_changes_no_later_pass(fe):
    x, down = fe.sparse([1, 2], line(0, 1)), fe.SparseDownsample(2)
    down(x).get_spatial_cache("subdivision")[0, 7] = True
    assert down(x).get_spatial_cache("subdivision").tolist() == [[True] * 2 + [False] * 6]


def test_bad_input(fe):
    x, mask = fe.sparse([1, 2], line(0, 1)), fe.array(np.ones((2, 8), bool))
    up, far = fe.SparseUpsample(2), fe.sparse([1, 2], line(0, 2**30))
    for error, message, call in [
        (ValueError, "factor must be from 1", lambda: fe.SparseDownsample(0)),
        (ValueError, "limit is 4096", lambda: fe.SparseUpsample((17, 17, 17))),
        (ValueError, "limit is 4096", lambda: fe.SparseUpsample(17)(x)),
        (ValueError, "mode must be", lambda: fe.SparseDownsample(2, "sum")),
        (ValueError, "subdivision is needed", lambda: up(x)),
        (ValueError, "subdivision is needed", lambda: up(fe.SparseDownsample(3)(x))),
        (TypeError, "must be bool", lambda: up(x, x.feats)),
        (ValueError, r"shape \(2, 8\)", lambda: up(x, mask[:, :4])),
        (ValueError, "on the sites of x", lambda: up(x, far.replace(mask))),
        (ValueError, "int32", lambda: up(far, mask)),
        (ValueError, "distinct", lambda: up(fe.sparse([1, 2], line(0, 0)), mask)),
        (ValueError, "multiple of the 8", lambda: fe.SparseChannel2Spatial()(x, mask)),
        (ValueError, r"shape \(N, C\)", lambda: fe.SparseSpatial2Channel()(x.reshape(1, 1))),
        (TypeError, "floating", lambda: fe.SparseDownsample(2)(x.replace(mask))),
        (TypeError, "x must be", lambda: up(x.feats)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_an_array_factor_is_no_parameter(fe):
    layer = fe.SparseDownsample(fe.array([2, 1, 2], "int32"))
    assert layer.factor == (2, 1, 2)
    assert not list(layer.parameters())
