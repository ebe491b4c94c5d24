"""Every backend of both frameworks against dense float64 convolution."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.accuracy_cases import (
    GEOMETRIES,
    check_half_precision_accumulates_in_float32,
    check_non_finite_values_reach_only_their_neighbours,
)
from support.oracle import assert_accurate, check_layer, random_sites
from support.strategies import geometries, site_arrays

pytestmark = pytest.mark.usefixtures("backend")
LARGE_REFERENCES = ("dilated", "five", "growing")  # Their dense convolution takes the time.


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("name", [slow(n) if n in LARGE_REFERENCES else n for n in GEOMETRIES])
def test_layers_in_every_precision(fe, name, dtype, inverse):
    kernel, geometry = GEOMETRIES[name]
    coords = random_sites(np.random.default_rng(1), 200)
    check_layer(fe, coords, (19, 7), kernel, inverse, dtype, **geometry)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("rows", "channels"),
    [(1, (1, 1)), (2, (3, 17)), (7, (16, 16)), (65, (33, 47)), slow(90, (300, 5)), (40, (6, 270))],
)
def test_sizes_around_the_tiles(fe, rows, channels, dtype):
    coords = random_sites(np.random.default_rng(rows), rows, (4, 4, 4))
    check_layer(fe, coords, channels, 3, dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", [slow("submanifold"), "halving"])
def test_enough_rows_for_several_chunks_and_threads(fe, name):
    kernel, geometry = GEOMETRIES[name]
    coords = random_sites(np.random.default_rng(2), 34000, (50, 50, 50), 1)
    check_layer(fe, coords, (3, 2), kernel, **geometry)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize(("channels", "groups"), [((6, 40), 2), ((9, 9), 9), ((4, 8), 4)])
def test_groups(fe, channels, groups, inverse):
    coords = random_sites(np.random.default_rng(3), 150)
    check_layer(fe, coords, channels, 3, inverse, groups=groups)
    check_layer(fe, coords, channels, 2, inverse, groups=groups, stride=2)


@pytest.mark.slow
@given(site_arrays(), geometries(), st.booleans(), st.booleans())
def test_any_sites_and_geometry(fe, coords, geometry, inverse, declared):
    kernel, options = geometry
    if declared:
        coords, options = coords + np.int32([0, 4, 4, 4]), options | {"extent": (9, 10, 9)}
    check_layer(fe, coords, (2, 3), kernel, inverse, "float64", **options)


@given(site_arrays(min_size=1), geometries())
def test_inverse_is_the_adjoint(fe, coords, geometry):
    (kernel, options), rng = geometry, np.random.default_rng(0)
    weight = fe.array(rng.standard_normal((3, *kernel, 2)))
    x = fe.sparse(rng.standard_normal((len(coords), 2)), coords, dtype="float64")
    y = fe.sparse_conv3d(x, weight, indice_key=0, **options)
    probe = y.replace(fe.array(rng.standard_normal(y.feats.shape)))
    back = fe.sparse_inverse_conv3d(probe, weight, None, options["stride"], options["dilation"], 0)
    assert np.dot(fe.list(y), fe.list(probe)) == pytest.approx(np.dot(fe.list(x), fe.list(back)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_accumulates_in_float32(fe, dtype):
    check_half_precision_accumulates_in_float32(fe, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_non_finite_values_reach_only_their_neighbours(fe, dtype):
    check_non_finite_values_reach_only_their_neighbours(fe, dtype)


def test_the_rule_rejects_a_small_error():
    reference = np.ones(10)
    with pytest.raises(AssertionError, match="against"):
        assert_accurate("output", reference + 1e-5, reference + 1e-7, reference, "float32")
