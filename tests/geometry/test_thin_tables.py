"""Large kernels and strides cost what their pairs do, and give what a whole table would."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparse3d_shared._core.plan_ops import HOST
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.neighbours import ListedTable
from sparse3d_shared._geometry.sites import SiteSet
from support.frontends import front_end
from support.oracle import brute_force_table, line, random_sites, rounded


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@given(triples(1, 5), triples(1, 4), triples(0, 3), triples(1, 3), st.integers(0, 99))
def test_listed_pairs_are_the_table(kernel, stride, padding, dilation, seed):
    rng = np.random.default_rng(seed)
    sources, targets = (
        random_sites(rng, 40, (side,) * 3, 2) - np.int32([0, 2, 0, 1]) for side in (7, 4)
    )
    sizes = kernel, stride, padding, dilation
    indexes = (SiteSet(HOST, each, 2).index for each in (sources, targets))
    table = ListedTable(*indexes, KernelGeometry(*sizes))
    np.testing.assert_array_equal(table.entries, brute_force_table(sources, targets, *sizes))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("kernel", "stride"), [((5, 5, 6), 6), ((7, 6, 6), 6)])
@pytest.mark.parametrize("kind", ["strided", "transposed", "transposed onto a few"])
def test_products_and_gradients(fe, backend, kind, kernel, stride, dtype):
    rng, geometry = np.random.default_rng(0), (kernel, (stride,) * 3, (0,) * 3, (1,) * 3)
    coords = random_sites(rng, *((30, (18,) * 3) if kind == "strided" else (6, (2,) * 3)), 1)
    onto = {"onto": fe.array(random_sites(rng, 15, (12,) * 3, 1))} if "onto" in kind else {}
    function = fe.sparse_conv3d if kind == "strided" else fe.sparse_conv_transpose3d

    def layer(feats, *parameters):
        x = fe.SparseTensor(feats, fe.array(coords))
        return function(x, *parameters, stride=stride, padding=0, **onto)

    # Small integers, whose sums are exact in float32 and are rounded once.
    shapes = (len(coords), 2), (2, *kernel, 2), (2,)
    feats, weight, bias = values = [rng.integers(-40, 40, shape) * 1.0 for shape in shapes]
    arrays = [fe.array(each, dtype) for each in values]
    outputs = fe.numpy(layer(*arrays).coords)
    cotangent = rng.integers(-40, 40, (len(outputs), 2)) * 1.0
    out, grads = fe.vjp(lambda *a: layer(*a).feats, arrays, fe.array(cotangent, dtype))

    is_strided, matrices = kind == "strided", weight.reshape(2, -1, 2)
    table = brute_force_table(*((coords, outputs) if is_strided else (outputs, coords)), *geometry)
    coarse, taps = (table >= 0).nonzero()
    read, written = (table[coarse, taps], coarse)[:: 1 if is_strided else -1]
    matrices = matrices.transpose((1, 0, 2) if is_strided else (1, 2, 0))  # (tap, out, in)
    expected = [np.tile(bias, (len(outputs), 1)), 0 * feats, 0 * matrices, cotangent.sum(0)]
    np.add.at(expected[0], written, np.einsum("poi,pi->po", matrices[taps], feats[read]))
    np.add.at(expected[1], read, np.einsum("poi,po->pi", matrices[taps], cotangent[written]))
    np.add.at(expected[2], taps, cotangent[written, :, None] * feats[read, None])
    expected[2] = expected[2].transpose((1, 0, 2) if is_strided else (2, 0, 1))
    for actual, exact in zip([out, *grads], expected, strict=True):
        assert fe.list(actual) == rounded(exact, dtype).reshape(-1).tolist()


def undone(fe, x):
    down, up = (
        fe.ones_layer(kind, 16, stride=16) for kind in ("SparseConv3d", "SparseInverseConv3d")
    )
    return up(down(x))


# Each layer, and how many isolated voxels it gets.
LAYERS = {
    "strided": (lambda fe, x: fe.ones_layer("SparseConv3d", 16, stride=16)(x), 2000),
    "overlapping": (lambda fe, x: fe.ones_layer("SparseConv3d", 16, stride=8)(x), 2000),
    "inverse": (undone, 2000),
    "max pool": (lambda fe, x: fe.SparseMaxPool3d(16)(x), 2000),
    "mean pool": (lambda fe, x: fe.SparseAvgPool3d(16)(x), 2000),
    "transposed": (lambda fe, x: fe.ones_layer("SparseConvTranspose3d", 9, stride=8)(x), 50),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("framework", ["torch", "mlx"])
def test_both_passes_take_memory_by_the_pair(framework, name):
    fe, (layer, rows) = front_end(framework, "cpu"), LAYERS[name]

    def run(rows):
        x = fe.sparse(np.ones(rows), line(*range(0, 40 * rows, 40)))
        out, (grad,) = fe.vjp(lambda feats: layer(fe, x.replace(feats)).feats, [x.feats])
        return len(fe.list(out)), fe.list(grad)

    run(rows)  # Loads the kernels, some of which only large layers use.
    tracemalloc.start()
    try:
        results, _ = run(rows)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 800 * results  # A table has 2,916 bytes or more for each.
