"""Layers without weights as dense float64 matrices, which share no code with the product."""

import numpy as np
from numpy.testing import assert_allclose

from support.frontends import EPSILON
from support.oracle import random_sites, rounded

DTYPES = ["float32", "float16", "bfloat16", "float64"]


def awkward_sites(rows=90, seed=0):
    """Unordered sites around the origin, in samples 0 and 2 of a batch of 4."""
    coords = random_sites(np.random.default_rng(seed), rows, (7, 6, 5))
    return coords * np.int32([2, 1, 1, 1]) - np.int32([0, 3, 2, 1])


def same_site(targets, sources):
    """The (targets, sources) mask of equal rows."""
    return (targets[:, None] == sources[None]).all(2)


def check_reduction(fe, layer, matrix, op="sum", dtype="float32", channels=3):
    """Hold `layer(feats)` and its gradient to the "sum", "mean" or "max" that `matrix` selects."""
    rng, matrix = np.random.default_rng(1), np.asarray(matrix, np.float64)
    feats, cotangent = (
        rounded(rng.standard_normal((rows, channels)) - 1, dtype) for rows in matrix.shape[::-1]
    )
    slopes = np.repeat(matrix[:, :, None], channels, 2)
    if op == "max":
        greatest = np.where(slopes > 0, feats, -np.inf).max(1, keepdims=True, initial=-np.inf)
        slopes = slopes * (feats == greatest)
    if op != "sum":
        slopes = slopes / np.maximum(slopes.sum(1, keepdims=True), 1)
    out, (grad,) = fe.vjp(layer, [fe.array(feats, dtype)], fe.array(cotangent, dtype))
    expected = np.einsum("tsc,sc->tc", slopes, feats), np.einsum("tsc,tc->sc", slopes, cotangent)
    for actual, wanted in zip((out, grad), expected, strict=True):
        assert fe.dtype_name(actual) == dtype
        assert tuple(actual.shape) == wanted.shape
        scale = abs(wanted).max(initial=0)
        assert_allclose(fe.numpy(actual), wanted, rtol=0, atol=EPSILON[dtype] * scale)
