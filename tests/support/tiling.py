"""Scenes and models for the tests of `apply_in_tiles`."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal


def terrain(side=40, samples=1, low=-13, seed=0):
    """The shuffled coords of rough surfaces with holes."""
    rng = np.random.default_rng(seed)
    cells = np.argwhere(rng.random((samples, side, side)) < 0.7)
    heights = 2 * np.sin(cells[:, 1] / 5) + rng.integers(0, 3, (2, len(cells))) + 2
    coords = np.concatenate([np.column_stack([cells, z.astype(int)]) for z in heights])
    return rng.permutation(np.unique(coords, axis=0) + np.array([0, low, low, low]))


def scene(fe, coords, channels=4, **options):
    feats = np.random.default_rng(1).normal(size=(len(coords), channels))
    return fe.sparse(feats, coords, **options)


def module(fe, run, **children):
    """An eval-mode module, which calls `run` with itself and the tensor."""

    class Custom(fe.nn.Module if fe.name == "mlx" else fe.xp.nn.Module):
        def forward(self, x):
            return run(self, x)

        if fe.name == "mlx":
            __call__ = forward

    model = Custom()
    for name, child in children.items():
        setattr(model, name, child)
    return model.eval()


def assert_same(fe, actual, expected):
    if hasattr(expected, "coords"):
        assert_array_equal(fe.numpy(actual.coords), fe.numpy(expected.coords))
        for name in ("scale", "shape", "spatial_shape", "dtype"):
            assert getattr(actual, name) == getattr(expected, name), name
        actual, expected = actual.feats, expected.feats
    assert actual.shape == expected.shape
    assert_allclose(fe.numpy(actual), fe.numpy(expected), 0, 1e-5, equal_nan=False)


def tiled(fe, model, x, max_voxels, **options):
    """The result, and the rows of each call of the model."""
    sizes = []

    def counted(piece):
        sizes.append(piece.feats.shape[0])
        return model(piece)

    result = fe.apply_in_tiles(counted, x, max_voxels=max_voxels, **options)
    assert max(sizes) <= max_voxels
    return result, sizes


def check_tiles(fe, model, x, max_voxels, **options):
    assert x.feats.shape[0] > max_voxels
    result, sizes = tiled(fe, model, x, max_voxels, **options)
    assert_same(fe, result, model(x))
    return sizes
