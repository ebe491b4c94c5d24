"""Memory follows the pairs that exist, and stays flat in a loop whose sites stop changing."""

import copy
import gc
import importlib
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest

from support.frontends import front_end
from support.oracle import line, random_sites

SIDE = 12
# What an inverse layer needs to know of a step. One map of these sites has 186,624 bytes.
LINK_BYTES = 3000


@pytest.fixture(params=["torch", "mlx"])
def fe(request):
    """On the host, where tracemalloc sees the maps."""
    return front_end(request.param, "cpu")


def start(fe):
    coords = random_sites(np.random.default_rng(0), 900, (SIDE,) * 3, 1)
    return fe.sparse(np.ones(900), coords, spatial_shape=SIDE)


def mean_over(fe, kernel):
    return fe.array(np.full((1, kernel, kernel, kernel, 1), kernel**-3.0), "float32")


def padded(fe, h, kernel=3):
    return fe.sparse_conv3d(h, mean_over(fe, kernel), padding=kernel // 2)


def down(fe, h):
    return fe.sparse_conv3d(h, mean_over(fe, 2), stride=2)


def up(fe, h):
    return fe.sparse_conv_transpose3d(h, mean_over(fe, 2), stride=2)


LOOPS = {
    "padded": lambda fe, h, x: padded(fe, h),
    "two kernels": lambda fe, h, x: padded(fe, padded(fe, h), 5),
    "pooled": lambda fe, h, x: fe.SparseMaxPool3d(3, 1, 1)(h),
    "union": lambda fe, h, x: fe.sparse_add(fe.sparse_conv3d(h, mean_over(fe, 3)), x),
    "union, reversed": lambda fe, h, x: fe.sparse_add(x, fe.sparse_conv3d(h, mean_over(fe, 3))),
    "union with itself": lambda fe, h, x: fe.sparse_add(padded(fe, h), h),
    "down and up": lambda fe, h, x: up(fe, down(fe, h)),
    "two unions": lambda fe, h, x: fe.sparse_add(up(fe, fe.sparse_add(*[down(fe, h)] * 2)), x),
    "residual": lambda fe, h, x: padded(fe, padded(fe, h)) + padded(fe, padded(fe, h)),
}


def run(fe, step, h, x, count):
    for _ in range(count):
        h = step(fe, h, x)
        fe.list(h)  # MLX would otherwise keep the graph.
    return h


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_memory_is_flat_once_the_sites_stop_changing(fe, name):
    x = start(fe)
    h = run(fe, LOOPS[name], x, x, 8)
    tracemalloc.start()
    try:
        h = run(fe, LOOPS[name], h, x, 2)
        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        h = run(fe, LOOPS[name], h, x, 10)
        gc.collect()
        grown = tracemalloc.get_traced_memory()[0] - before
    finally:
        tracemalloc.stop()
    assert grown < 10 * 2 * LINK_BYTES


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_leaves_no_cycle(fe, name):
    x = start(fe)
    gc.disable()
    try:
        h = run(fe, LOOPS[name], x, x, 8)
        caches = [weakref.ref(each._sites.cache) for each in (x, h)]
        del x, h
        assert [cache() for cache in caches] == [None, None]
    finally:
        gc.enable()


def through_a_file(fe, x, folder):
    checkpoint = importlib.import_module(f"{fe.api.__name__}.checkpoint")
    prefix = "" if fe.name == "torch" else "mlx_"
    getattr(checkpoint, f"{prefix}save_tensor")(x, folder / "x")
    return getattr(checkpoint, f"{prefix}load_tensor")(folder / "x")


@pytest.mark.slow
def test_a_thousand_steps_are_stored_with_their_links(fe, tmp_path):
    x = start(fe)
    h = run(fe, LOOPS["padded"], x, x, 1000)
    pickled = pickle.dumps(h)
    assert len(pickled) < 1000 * LINK_BYTES
    for twin in (h, pickle.loads(pickled), copy.deepcopy(h), through_a_file(fe, h, tmp_path)):
        lineage = twin._sites.lineage()
        assert len(lineage) == 1001
        np.testing.assert_array_equal(lineage[0].coords, fe.numpy(x.coords))


def test_inverse_layers_undo_steps_on_the_same_sites(fe):
    x = h = start(fe)
    for key in range(6):
        h = fe.sparse_conv3d(h, mean_over(fe, 3), padding=1, indice_key=key)
    for key in reversed(range(6)):
        h = fe.sparse_inverse_conv3d(h, mean_over(fe, 3), indice_key=key)
    assert fe.list(h.coords) == fe.list(x.coords)


def test_a_large_transposed_kernel_builds_no_table_of_rows_by_taps(fe):
    layer, x = fe.ones_layer("SparseConvTranspose3d", 8, stride=8), fe.sparse([1], line(0))
    fe.list(layer(x))  # Loads the kernels.
    x = fe.sparse(np.arange(200), line(*range(200)))
    tracemalloc.start()
    try:
        y = layer(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100 * y.feats.nbytes
    assert fe.list(y) == np.arange(200).repeat(512).tolist()


@pytest.mark.slow
def test_overlapping_windows_too_large_for_a_table_are_refused(fe):
    x = fe.sparse(np.ones(3000), line(*range(0, 60_000, 20)))
    with pytest.raises(ValueError, match=r"4096 overlapping taps each; the limit is 2\^33"):
        fe.SparseConvTranspose3d(1, 1, 16, 2)(x)
