"""Layers in one to four axes. Values are small integers, so every comparison is exact."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

from support.loop_oracle import LoopConvolution
from support.oracle import random_sites
from support.strategies import layers_of_any_axes

EXTENTS = {1: (30,), 2: (8, 7), 3: (5, 6, 4), 4: (4, 3, 4, 3)}
every_axes = pytest.mark.parametrize("axes", EXTENTS)
dense_axes = pytest.mark.parametrize("axes", [1, 2, 3])


def integers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float64)


def cloud(fe, axes, channels=2, rows=40, **options):
    coords = random_sites(np.random.default_rng(axes), rows, EXTENTS[axes])
    return fe.sparse(integers(rows, channels), coords, (2,), **options)


def filled(fe, layer):
    return fe.load(layer, {key: integers(*v.shape) for key, v in fe.state(layer).items()})


def read(dense, coords):
    return np.moveaxis(np.asarray(dense), 1, -1)[tuple(coords.T)]


@settings(max_examples=30)
@given(layers_of_any_axes())
def test_a_layer_its_gradients_and_its_inverse_equal_a_loop(fe, backend, case):
    coords, options = case
    loop, axes = LoopConvolution(coords, **options), coords.shape[1] - 1
    layer = filled(fe, getattr(fe, f"SparseConv{axes}d")(2, 3, bias=False, **options))
    feats, weight = integers(len(coords), 2), fe.numpy(layer.weight)
    taps = options["kernel_size"] if options["kernel_shape"] == "box" else (loop.taps,)
    assert weight.shape == (3, *taps, 2)
    x = fe.sparse(feats, coords)
    y = layer(x)
    assert fe.numpy(y.coords).tolist() == loop.out_coords and y.scale == options["stride"]
    assert_array_equal(fe.numpy(y.feats), loop.forward(feats, weight))

    grad = integers(len(loop.out_coords), 3)
    given = options | ({"kernel_size": None} if options["kernel_shape"] == "box" else {})
    _, grads = fe.vjp(
        lambda feats, weight: fe.sparse_conv(x.replace(feats), weight, **given).feats,
        [x.feats, layer.weight],
        fe.array(grad, "float32"),
    )
    assert_array_equal(fe.numpy(grads[0]), loop.adjoint(grad, weight))
    assert fe.list(grads[1]) == loop.weight_gradient(feats, grad).reshape(-1).tolist()

    inverse = getattr(fe, f"SparseInverseConv{axes}d")(3, 2, bias=False, **options)
    fe.load(inverse, {"weight": weight})
    y = y.replace(fe.array(grad, "float32"))
    unlinked = fe.sparse_prune(y, fe.array(np.ones(len(grad), bool)))
    for back in (inverse(y), inverse(y, onto=x), inverse(unlinked, onto=x)):
        assert fe.numpy(back.coords).tolist() == coords.tolist() and back.scale == (1,) * axes
        assert_array_equal(fe.numpy(back.feats), loop.adjoint(grad, weight))


@settings(max_examples=20)
@given(layers_of_any_axes(max_size=8))
def test_a_transposed_layer_equals_a_loop(fe, backend, case):
    coords, options = case
    loop, axes = LoopConvolution(coords, **options, transposed=True), coords.shape[1] - 1
    layer = filled(fe, getattr(fe, f"SparseConvTranspose{axes}d")(2, 3, bias=False, **options))
    x = fe.sparse(integers(len(coords), 2), coords)
    given = options | ({"kernel_size": None} if options["kernel_shape"] == "box" else {})
    expected = loop.forward(fe.numpy(x.feats), fe.numpy(layer.weight).swapaxes(0, -1))
    for y in (layer(x), fe.sparse_conv_transpose(x, layer.weight, **given)):
        assert fe.numpy(y.coords).tolist() == loop.out_coords
        assert_array_equal(fe.numpy(y.feats), expected)


@settings(max_examples=15)
@given(layers_of_any_axes())
def test_pooling_equals_a_loop(fe, case):
    coords, options = case
    options = options | {"kernel_shape": "box"}
    loop, feats = LoopConvolution(coords, **options), integers(len(coords), 1)
    windows = [[] for _ in loop.out_coords]
    for source, _, target in loop.triples:
        windows[target].append(feats[source, 0])
    del options["kernel_shape"]
    for name, reduce in (("Max", np.max), ("Avg", np.mean)):
        layer = getattr(fe, f"Sparse{name}Pool{coords.shape[1] - 1}d")(**options)
        y = layer(fe.sparse(feats, coords))
        assert fe.numpy(y.coords).tolist() == loop.out_coords
        assert_allclose(fe.list(y), [reduce(window) for window in windows], atol=1e-6)


@dense_axes
@pytest.mark.parametrize("stride", [1, 2])
def test_convolution_equals_dense(fe, axes, stride):
    x = cloud(fe, axes, 4, spatial_shape=EXTENTS[axes])
    options = {"stride": stride, "dilation": 2, "padding": 2, "groups": 2}
    layer = filled(fe, getattr(fe, f"SparseConv{axes}d")(4, 6, 3, **options))
    arrays = x.to_dense(), fe.xp.moveaxis(layer.weight, -1, 1), layer.bias
    dense = getattr(functional, f"conv{axes}d")(
        *(torch.from_numpy(fe.numpy(array)) for array in arrays), **options
    )
    y = layer(x)
    assert y.spatial_shape == dense.shape[2:]
    assert_array_equal(fe.numpy(y.feats), read(dense, fe.numpy(y.coords)))


@dense_axes
@pytest.mark.parametrize("added", [0, 1, (2, 0, 1)])
def test_output_padding_gives_the_dense_result(fe, axes, added):
    x = cloud(fe, axes, spatial_shape=EXTENTS[axes])
    added = added if isinstance(added, int) else added[:axes]
    options = {"stride": 3, "padding": 2, "output_padding": added}
    layer = getattr(fe, f"SparseConvTranspose{axes}d")(2, 3, 4, bias=False, **options)
    arrays = x.to_dense(), fe.xp.moveaxis(filled(fe, layer).weight, -1, 1)
    dense = getattr(functional, f"conv_transpose{axes}d")(
        *(torch.from_numpy(fe.numpy(array)) for array in arrays), **options
    )
    assert_array_equal(fe.numpy(layer(x).to_dense()), dense)
    assert ("output_padding" in repr(layer)) == (added != 0)
    if axes == 3:
        y = fe.sparse_conv_transpose3d(x, layer.weight, **options)
        assert_array_equal(fe.numpy(y.to_dense()), dense)


def test_a_kernel_as_large_as_its_stride_keeps_only_pairs_in_4d(fe):
    coords = random_sites(np.random.default_rng(0), 12, (20,) * 4)
    options = {"kernel_size": (4, 3, 4, 2), "stride": (4, 3, 4, 2), "dilation": 1, "padding": 0}
    layer = filled(fe, fe.SparseConv4d(2, 3, bias=False, **options))
    loop, feats = LoopConvolution(coords, **options, kernel_shape="box"), integers(12, 2)
    y = layer(fe.sparse(feats, coords))
    assert_array_equal(fe.numpy(y.feats), loop.forward(feats, fe.numpy(layer.weight)))


def test_a_cross_searches_only_its_taps(fe, searches):
    fe.SparseConv4d(2, 2, 9, kernel_shape="cross")(cloud(fe, 4))  # A box would pass the limit.
    assert [geometry.taps for geometry in searches][-1:] == [33]


@every_axes
def test_the_minkowski_rule_floors(fe, axes):
    x = cloud(fe, axes)
    for shape in ("box", "cross"):
        options = {"site_rule": "minkowski", "kernel_shape": shape}
        y = getattr(fe, f"SparseConv{axes}d")(2, 2, 3, 2, **options)(x)
        floors = np.unique(fe.numpy(x.coords) // [1, *[2] * axes], axis=0)
        assert_array_equal(fe.numpy(y.coords), floors)


@every_axes
def test_resampling_there_and_back(fe, axes):
    x = cloud(fe, axes, spatial_shape=EXTENTS[axes])
    folded = fe.SparseSpatial2Channel(2)(x)
    assert folded.shape[1] == 2 * 2**axes and folded.scale == (2,) * axes
    assert fe.list(fe.SparseChannel2Spatial(2)(folded)) == fe.list(x)
    children = folded.get_spatial_cache("subdivision")
    folded.clear_spatial_cache()
    rebuilt = fe.SparseChannel2Spatial(2)(folded, children)
    assert fe.list(rebuilt.to_dense(EXTENTS[axes])) == fe.list(x.to_dense())
    factor = (2, 1, 3, 2)[:axes]
    coarse = fe.SparseDownsample(factor, "max")(x)
    pool = getattr(fe, f"SparseMaxPool{axes}d")(factor, site_rule="minkowski")
    assert fe.list(coarse) == fe.list(pool(x))
    assert fe.list(fe.SparseUpsample(factor)(coarse).coords) == fe.list(x.coords)


@every_axes
def test_sets_equal_dense_arithmetic(fe, axes):
    x, y = (cloud(fe, axes, rows=rows, spatial_shape=EXTENTS[axes]) for rows in (40, 17))
    assert fe.list(fe.sparse_add(x, y).to_dense()) == fe.list(x.to_dense() + y.to_dense())
    ordered = fe.sparse_sort(x)
    assert fe.numpy(ordered.coords).tolist() == sorted(fe.numpy(x.coords).tolist())
    assert fe.list(x.feats[fe.sparse_lookup(x, ordered.coords)]) == fe.list(ordered)
    assert fe.list(fe.sparse_cat([x[0], x[1]], 0).to_dense()) == fe.list(x.to_dense())


@pytest.mark.parametrize("axes", [2, 3, 4])
@pytest.mark.parametrize("reduce", ["max", "mean", "sum", "concat"])
def test_collapsing_equals_dense(fe, axes, reduce):
    extent = EXTENTS[axes]
    x = cloud(fe, axes, spatial_shape=extent, scale=(1, 2, 3, 4)[:axes])
    coords, feats = fe.numpy(x.coords), torch.from_numpy(fe.numpy(x.feats)).requires_grad_()
    for axis in (0, 1, -1):
        dense = feats.new_full((2, *extent, 2), torch.nan)
        dense = dense.index_put(tuple(torch.from_numpy(coords).long().T), feats)
        dense = dense.movedim(1 + axis % axes, -1)
        kept = np.unique(np.delete(coords, 1 + axis % axes, 1), axis=0)
        columns = dense[tuple(torch.from_numpy(kept).long().T)]
        expected = {
            "max": columns.nan_to_num(-99).amax(-1),
            "mean": columns.nanmean(-1),
            "sum": columns.nansum(-1),
            "concat": columns.nan_to_num(0).flatten(1),
        }[reduce]
        y = fe.SparseCollapse(axis, reduce)(x)
        assert_array_equal(fe.numpy(y.coords), kept)
        assert y.scale == tuple(np.delete(x.scale, axis))
        assert y.spatial_shape == tuple(np.delete(extent, axis))
        grad = integers(*expected.shape)
        out, (ours,) = fe.vjp(
            lambda feats, axis=axis: fe.sparse_collapse(x.replace(feats), axis, reduce).feats,
            [x.feats],
            fe.array(grad, "float32"),
        )
        (theirs,) = torch.autograd.grad(expected, feats, torch.from_numpy(grad))
        assert_allclose(fe.numpy(out), expected.detach(), atol=1e-6)
        assert_allclose(fe.numpy(ours), theirs, atol=1e-6)


def test_collapsing_shares_the_maps_of_its_sites(fe, searches):
    x, head = cloud(fe, 3), fe.SparseConv2d(2, 2, 3)
    head(fe.sparse_collapse(x))
    searches.clear()
    head(fe.sparse_collapse(x * 2, 2, "sum"))
    assert searches == []


@pytest.mark.parametrize("axes", [1, 2, 4])
def test_windows_that_hold_every_site_attend_as_in_3d(fe, axes):
    x = cloud(fe, axes, 16)
    rows = np.column_stack([fe.numpy(x.coords)[:, 0], *np.divmod(np.arange(40), 7), [0] * 40])
    for mode, size in (("windowed", EXTENTS[axes]), ("double_windowed", 64)):
        layer = fe.SparseMultiHeadAttention(16, 2, attn_mode=mode, window_size=size)
        reference = fe.SparseMultiHeadAttention(16, 2, attn_mode=mode, window_size=64)
        expected = fe.load(reference, fe.state(layer))(fe.sparse(fe.numpy(x.feats), rows))
        assert_allclose(fe.numpy(layer(x).feats), fe.numpy(expected.feats), atol=1e-5)


@every_axes
def test_rotary_embedding_turns_a_pair_for_each_axis(fe, axes):
    x = cloud(fe, axes)
    unit = x.replace(fe.array(np.tile([1, 0], (40, 1, axes)), "float32"))
    turned = fe.numpy(fe.SparseRotaryPositionEmbedder(2 * axes, axes)(unit).feats)
    assert_allclose(turned[:, 0, 1::2], np.sin(fe.numpy(x.coords)[:, 1:]), atol=1e-5)


@pytest.mark.parametrize(("axes", "kernel_shape", "taps"), [(2, "box", (3, 3)), (4, "cross", (9,))])
def test_a_unet_trains_in_other_axes(fe, axes, kernel_shape, taps):
    x, model = cloud(fe, axes), fe.SparseUNet(2, 3, (4, 8), axes=axes, kernel_shape=kernel_shape)
    assert fe.list(model(x).coords) == fe.list(x.coords)
    grads = fe.parameter_grads(model, lambda: (model(x).feats ** 2).sum())
    assert grads["stem.conv.weight"].shape == (4, *taps, 2)
    assert all(grad.any() for grad in grads.values())


@every_axes
def test_no_sites(fe, axes):
    x = fe.sparse(np.zeros((0, 2)), np.zeros((0, 1 + axes)), (3,))
    down = getattr(fe, f"SparseConv{axes}d")(2, 4, 3, 2, kernel_shape="cross")(x)
    up = getattr(fe, f"SparseConvTranspose{axes}d")(4, 2, 2, 2)(down)
    assert tuple(up.coords.shape) == (0, 1 + axes)
    assert tuple(up.to_dense(2).shape) == (3, 2, *[2] * axes)
    if axes > 1:
        flat = fe.sparse_collapse(x, 0, "concat", size=5)
        assert (len(flat), *flat.feats.shape, *flat.coords.shape) == (3, 0, 10, 0, axes)


@every_axes
def test_both_frameworks_agree_and_fuse(both, axes):
    results, state = [], None
    for fe in both:
        conv, inverse = (getattr(fe, f"Sparse{kind}Conv{axes}d") for kind in ("", "Inverse"))
        model = fe.SparseSequential(
            conv(2, 8, 3, kernel_shape="cross"),
            fe.SparseBatchNorm(8),
            fe.SparseReLU(),
            conv(8, 8, 3, 2, groups=8),
            inverse(8, 3, 3, 2),
        )
        state = state or fe.state(model)
        fe.load(model, state).eval()
        x = cloud(fe, axes)
        results += [fe.numpy(model(x).feats), fe.numpy(fe.fuse(model, x)(x).feats)]
    for result in results[1:]:
        assert_allclose(result, results[0], atol=1e-5)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda fe, x: fe.SparseConv3d(2, 2, 3)(x), r"is 3D.*x is 2D.*ends in 2d.*batch column"),
        (lambda fe, x: fe.SparseInverseConv4d(2, 2, 3)(x), "is 4D.*x is 2D"),
        (lambda fe, x: fe.SparseConvTranspose1d(2, 2, 3)(x), "is 1D.*x is 2D"),
        (lambda fe, x: fe.SparseMaxPool3d(2)(x), "is 3D.*x is 2D"),
        (lambda fe, x: fe.SparseConv2d(2, 2, (3, 3, 3)), "kernel_size.*2D"),
        (lambda fe, x: fe.SparseDownsample((2, 2, 2))(x), "factor.*2D"),
        (lambda fe, x: fe.sparse_conv(x, fe.xp.ones((2, 3, 3, 3, 2))), r"\(C_out, Kx, Ky, C_in"),
        (lambda fe, x: fe.SparseConv2d(2, 2, 3)(x, onto=cloud(fe, 3)), "2D and 3D"),
        (lambda fe, x: fe.SparseConv2d(2, 2, 3)(x, onto=cloud(fe, 3).coords), r"\(N, 3\)"),
        (lambda fe, x: fe.sparse_lookup(x, cloud(fe, 3).coords), r"\(N, 3\)"),
        (lambda fe, x: x.replace(x.feats, cloud(fe, 3).coords), r"\(N, 3\)"),
        (lambda fe, x: x + cloud(fe, 3), "2 and 3 spatial axes"),
        (lambda fe, x: fe.sparse_add(x, cloud(fe, 3)), "2D and 3D"),
        (lambda fe, x: fe.sparse_cat([x, cloud(fe, 3)], 0), "2D and 3D"),
        (lambda fe, x: fe.SparseRotaryPositionEmbedder(2)(x.reshape(1, 2)), "dim=2"),
        (lambda fe, x: fe.SparseConv2d(2, 2, 2, kernel_shape="cross"), "odd kernel_size"),
        (lambda fe, x: fe.SparseConv2d(2, 2, 3, kernel_shape="star"), "kernel_shape"),
        (lambda fe, x: fe.sparse_conv(x, fe.xp.ones((2, 5, 2)), kernel_shape="cross"), "kernel_s"),
        (lambda fe, x: fe.SparseConvTranspose2d(2, 2, 3, 2, output_padding=2), "smaller than"),
        (lambda fe, x: fe.sparse_collapse(x, 2), "batch column"),
        (lambda fe, x: fe.sparse_collapse(fe.sparse_collapse(x)), "global pooling"),
        (lambda fe, x: fe.sparse_collapse(x, 0, "concat"), "size=.*spatial_shape="),
        (lambda fe, x: fe.sparse_collapse(x, 0, "concat", size=7), "run from 0 to 7"),
        (lambda fe, x: fe.SparseCollapse(0, "max", size=7), "only with reduce='concat'"),
    ],
)
def test_errors(fe, use, message):
    with pytest.raises(ValueError, match=message):
        use(fe, cloud(fe, 2))


def test_an_inverse_layer_after_pruning_names_onto(fe):
    x = cloud(fe, 3)
    down, up = fe.SparseConv3d(2, 2, 3, 2), filled(fe, fe.SparseInverseConv3d(2, 2, 3, 2))
    coarse = filled(fe, down)(x)
    mask = coarse.feats[:, :1] > 0
    pruned = fe.sparse_prune(coarse, mask)
    with pytest.raises(ValueError, match=r"pruning.*onto="):
        up(pruned)
    expected = fe.list(up(coarse.replace(coarse.feats * mask)))
    assert fe.list(up(pruned, onto=x)) == expected
    y = fe.sparse_inverse_conv3d(pruned, up.weight, up.bias, 2, onto=x.coords)
    assert fe.list(y) == expected and y.scale == x.scale


def test_an_inverse_layer_must_repeat_the_kernel_shape(fe):
    coarse = fe.SparseConv2d(2, 2, 3, 2, kernel_shape="cross")(cloud(fe, 2))
    with pytest.raises(ValueError, match=r"kernel_shape.*'cross'; got 'box'"):
        fe.SparseInverseConv2d(2, 2, 3, 2)(coarse)
