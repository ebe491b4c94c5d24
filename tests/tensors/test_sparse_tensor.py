"""What `SparseTensor` adds: coordinates, caches, links and the dense form."""

import copy
import pickle
import typing
import weakref
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_array_equal

from support.oracle import line
from support.strategies import site_arrays


@pytest.fixture
def x(fe):
    return fe.sparse([1, 2, 4], line(0, 1, 2))


def conv(fe, x):
    return fe.list(fe.ones_layer("SparseConv3d", 3)(x))


def down(fe, x, **options):
    return fe.ones_layer("SparseConv3d", 2, stride=2, **options)(x)


def up(fe, x, **options):
    return fe.ones_layer("SparseInverseConv3d", 2, stride=2, **options)(x)


def test_constructor_forms(fe, x):
    for y in (fe.SparseTensor(x.data), fe.SparseTensor(data=x.data), fe.SparseTensor(**x.data)):
        assert y.feats is x.feats
        assert y.coords is x.coords
    y = fe.SparseTensor(x.data, scale=(2, 2, Fraction(1, 2)), spatial_cache={"mine": 1})
    assert (y._scale, y.get_spatial_cache()) == ((2, 2, 0.5), {"mine": 1})
    assert all(type(factor) is Fraction for factor in x._scale + y._scale)


def test_assignment(fe, x):
    x._shape = (3, 1)
    assert (tuple(x._shape), len(x.layout)) == ((3, 1), 3)
    x.data = {"feats": x.feats[:2], "coords": x.coords[:2]}
    assert (conv(fe, x), len(x)) == ([3, 3], 3)
    x.data["feats"] = x.feats[:1]
    x.coords = x.coords[:1]
    assert conv(fe, x) == [1]


def test_tensor_lists(fe, x):
    y = fe.SparseTensor.from_tensor_list(
        [x.feats, x.feats[:1], x.feats[:0]], [x.coords + 7, x.coords[:1, 1:], x.coords[:0]]
    )
    feats, coords = y.to_tensor_list()
    assert [fe.list(part) for part in feats] == [[1, 2, 4], [1], []]
    assert [fe.list(part[:1]) for part in coords] == [[0, 7, 7, 7], [1, 0, 0, 0], []]
    with pytest.raises(ValueError, match="coords_list"):
        fe.SparseTensor.from_tensor_list([x.feats[:1], x.feats[:2]], [x.coords[:2], x.coords[:1]])


def test_full(fe):
    x = fe.SparseTensor.full((-1, 0, 3, 0, 0, 4), (2, 3), 1.5, fe.xp.float16)
    cells = [[-1, 0, 3], [-1, 0, 4], [0, 0, 3], [0, 0, 4]]
    assert fe.numpy(x.coords).tolist() == [[b, *cell] for b in (0, 1) for cell in cells]
    assert (tuple(x.shape), fe.dtype_name(x), set(fe.list(x))) == ((2, 3), "float16", {1.5})


@given(site_arrays(0, 3))
def test_dense_round_trip(fe, coords):
    values = np.arange(1.0, 6 * len(coords) + 1).reshape(-1, 2, 3)
    x = fe.sparse(values, coords, (4,), spatial_shape=(4, 5, 6))
    expected = np.zeros((4, 2, 3, 4, 5, 6))
    expected[coords[:, 0], :, :, coords[:, 1], coords[:, 2], coords[:, 3]] = values
    dense, (grad,) = fe.vjp(
        lambda f: x.replace(f).to_dense(), [x.feats], fe.array(expected, "float32")
    )
    assert_array_equal(fe.numpy(dense), expected)
    assert_array_equal(fe.numpy(grad), values)
    back = fe.SparseTensor.from_dense(dense)
    assert fe.numpy(back.coords).tolist() == sorted(coords.tolist())
    assert_array_equal(fe.numpy(back.to_dense()), expected)


def test_from_dense_with_a_mask_keeps_zeros(fe):
    dense, mask = np.float32([0, 5, 7]).reshape(1, 1, 3, 1, 1), np.array([True, False, True])
    x = fe.SparseTensor.from_dense(fe.array(dense), fe.array(mask.reshape(1, 3, 1, 1)))
    assert (fe.list(x), fe.list(x.coords[:, 1])) == ([0, 7], [0, 2])


def test_rows_not_grouped_by_sample(fe):
    x = fe.sparse([1, 2, 4, 8], [[1, 0, 0, 0], [0, 2, 0, 0], [1, 2, 0, 0], [0, 0, 0, 0]])
    assert fe.list(x.batch_broadcast_map) == [1, 0, 1, 0]
    assert fe.list(x.sum(1)) == [10, 5]
    assert fe.list(x * fe.array([[1], [10]], "float32")) == [10, 2, 40, 8]
    assert (fe.list(x[1]), fe.list(x[1].coords)) == ([1, 4], [0, 0, 0, 0, 0, 2, 0, 0])
    for member in ("layout", "cum_seqlen"):
        with pytest.raises(ValueError, match=r"x\[:\]"):
            getattr(x, member)
    assert (fe.list(x[:]), x[:].layout) == ([2, 8, 1, 4], [slice(0, 2), slice(2, 4)])


def test_cat_of_batches(fe, x):
    empty = fe.sparse(np.zeros((0, 1)), line(), (2, 1))
    joined = fe.sparse_cat([x, empty, x, empty], 0)
    assert fe.list(joined.seqlen) == [3, 0, 0, 3, 0, 0]
    assert [len(part.feats) for part in fe.sparse_unbind(joined, 0)] == [3, 0, 0, 3, 0, 0]
    wide, tall = (fe.sparse([1], line(0), spatial_shape=s) for s in [(9, 1, 1), (1, 1, 8)])
    assert tuple(fe.sparse_cat([wide, tall], 0).spatial_shape) == (9, 1, 8)
    assert tuple(fe.sparse_cat([wide, x], 0).spatial_shape) == (3, 1, 1)
    with pytest.raises(ValueError, match="equal scales"):
        fe.sparse_cat([x, down(fe, x)], 0)


@pytest.mark.parametrize("how", ["replace", "assign", "edit", "edit derived"])
def test_nothing_is_stale_after_coords_change(fe, x, how):
    if how == "edit derived":
        x = up(fe, down(fe, x)).replace(x.feats)
    assert (conv(fe, x), len(x.layout)) == ([3, 7, 6], 1)
    x.register_spatial_cache("mine", 1)
    moved = fe.array(line(0, 1, 9))
    if how == "replace":
        x = x.replace(x.feats, moved)
    elif how == "assign":
        x.coords = moved
    else:
        x.coords[2, 1] = 9
    assert (conv(fe, x), x.spatial_shape[0], x.get_spatial_cache("mine")) == ([3, 3, 4], 10, None)


def test_an_edit_changes_the_layout_but_not_the_parent_of_a_coarse_set(fe, x):
    coarse = down(fe, x)
    x.coords[2, 0] = 1
    assert x.layout == [slice(0, 2), slice(2, 3)]
    assert_array_equal(fe.numpy(up(fe, coarse).coords), line(0, 1, 2))


def test_a_clone_has_its_own_coords(fe, x):
    x.clone().coords[2, 1] = 9
    assert conv(fe, x) == [3, 7, 6]


def test_replace_keeps_trailing_samples_and_equal_coords_keep_the_link(fe):
    x = fe.sparse([1, 2], [[0, 0, 0, 0], [2, 0, 0, 0]])
    assert len(x.replace(x.feats[:1], x.coords[:1])) == 3
    coarse = down(fe, x)
    assert fe.list(up(fe, coarse.replace(coarse.feats, coarse.coords + 0))) == [1, 2]


def test_user_cache(fe, x):
    x.register_spatial_cache("key", "fine")
    coarse, twin = down(fe, x), -x
    assert coarse.get_spatial_cache("key") is None
    assert up(fe, coarse).get_spatial_cache() == {"key": "fine"}
    coarse.register_spatial_cache("key", "coarse")
    assert fe.ones_layer("SparseConv3d", 3, stride=2)(x).get_spatial_cache() == {}
    x.clear_spatial_cache()
    assert (x.get_spatial_cache(), twin.get_spatial_cache("key")) == ({}, "fine")
    coarse.clear_spatial_cache()
    with pytest.raises(ValueError, match="no link"):
        up(fe, coarse)


def test_different_coords_do_not_combine(fe, x):
    for other in (fe.sparse([1, 2, 4], line(0, 2, 1)), fe.sparse([1], line(0))):
        with pytest.raises(ValueError, match="same coords"):
            x + other
        with pytest.raises(ValueError, match="same coords"):
            fe.sparse_cat([x, other], 1)


def test_equal_coords_keep_what_either_had(fe, x, searches):
    coarse = down(fe, x)
    bare = fe.SparseTensor(coarse.feats, coarse.coords + 0)
    conv(fe, coarse)
    coarse.register_spatial_cache("theirs", 1)
    bare.register_spatial_cache("ours", 2)
    for result in (
        bare + coarse,
        coarse + bare,
        fe.sparse_cat([bare, coarse], 1).unbind(1)[0].reshape(1),
    ):
        conv(fe, result)
        assert result.get_spatial_cache() == {"theirs": 1, "ours": 2}
        assert (len(up(fe, result).feats), up(fe, result)._scale) == (3, (1, 1, 1))
    assert len(searches) == 2
    assert bare.get_spatial_cache() == {"ours": 2}
    rival = down(fe, fe.sparse([1, 1], line(1, 3)))
    assert [len(up(fe, y).feats) for y in (coarse + rival, rival + coarse)] == [3, 2]


def test_maps_are_built_once_whatever_the_indice_key(fe, x, searches):
    first, second = down(fe, x, indice_key="a"), down(fe, x, indice_key="b")
    for y in (x, first, second, up(fe, first, indice_key="a"), up(fe, second, indice_key="b")):
        conv(fe, y.half().float().detach().clone())
    assert len(searches) == 3


def test_a_parent_holds_its_children_weakly(fe, x):
    coarse = down(fe, x)
    parent, child = weakref.ref(x._sites), weakref.ref(coarse._sites)
    assert up(fe, coarse)._sites is parent()
    del coarse
    assert (child(), parent() is x._sites) == (None, True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_links_survive_copies(fe, duplicate):
    x = fe.sparse([4, 1, 2], line(4, 0, 1), (2, 1), spatial_shape=(8, 8, 8))
    x.register_spatial_cache("mine", 1)
    coarsest = duplicate(down(fe, down(fe, x, indice_key="a")).detach())
    y = up(fe, up(fe, coarsest), indice_key="a")
    assert (fe.list(y), fe.list(y.coords[:, 1]), len(y)) == ([4, 3, 3], [4, 0, 1], 2)
    assert (tuple(y.spatial_shape), y._scale, y.get_spatial_cache("mine")) == (
        (8,) * 3,
        (1,) * 3,
        1,
    )


def test_coords_that_change_dtype_in_place(fe, backend, x):
    def shift(offsets):
        if fe.name == "torch":
            x.coords.data = x.coords + offsets
        else:
            x.coords += offsets

    assert conv(fe, x) == [3, 7, 6]
    shift(fe.array([[0, 1, 1, 1], [0, 1, 1, 1], [0, 9, 1, 1]], "int64"))
    assert (conv(fe, x), fe.dtype_name(x.coords)) == ([3, 3, 4], "int32")
    with pytest.raises(TypeError, match="must hold integers"):
        shift(fe.array([0, 0.5, 0, 0], "float32"))
        conv(fe, x)


def test_a_batch_size_is_declared_only_by_the_user(fe, x):
    copied = x.clone()
    copied.coords[2, 0] = 1
    assert fe.list(copied.seqlen) == [2, 1]
    copied._shape = (2, 1)
    copied.coords = x.coords
    assert fe.list(copied.seqlen) == [3, 0]
    replaced = copied.replace(x.feats, x.coords + 0)
    replaced.coords = x.coords * 2
    assert fe.list(replaced.seqlen) == [3, 0]
    replaced._shape = None
    assert fe.list(replaced.seqlen) == [3]


def test_assigning_an_equal_shape_keeps_the_link(fe, x):
    coarse = down(fe, x)
    for shape in (None, (1, 1)):
        coarse._shape = shape
        assert fe.list(up(fe, coarse)) == [3, 3, 4]


def test_updating_data_changes_the_tensor(fe, x):
    x.data.update(feats=x.feats * 2)
    assert fe.list(x) == [2, 4, 8]


def test_a_subclass_may_be_generic(fe):
    class Labelled(fe.SparseTensor, typing.Generic[typing.AnyStr]):
        pass

    assert typing.get_origin(Labelled[str]) is Labelled


def test_the_spatial_cache_has_the_name_that_trellis_reads(fe):
    x = fe.sparse([1], [[0, 0, 0, 0]])
    x.register_spatial_cache("key", 7)
    assert x._spatial_cache == {"key": 7}
