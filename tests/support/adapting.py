"""Helpers for the tests of checkpoints, conversion and adapters."""

import importlib

import numpy as np

from support.frontends import mlx_name


def function(fe, submodule, name):
    """A function of a public submodule, under the front end's name for it."""
    module = importlib.import_module(f"{fe.api.__name__}.{submodule}")
    return getattr(module, name if fe.name == "torch" else mlx_name(name))


def container(fe, **layers):
    """A module that only holds these layers."""
    model = (fe.xp.nn if fe.name == "torch" else fe.nn).Module()
    for name, layer in layers.items():
        setattr(model, name, layer)
    return model


def random_coords(seed, count, shape, batch_size=2):
    """Distinct (batch, *cell) rows in random order."""
    grid = (batch_size, *shape)
    cells = np.random.default_rng(seed).permutation(int(np.prod(grid)))[:count]
    return np.stack(np.unravel_index(cells, grid), 1).astype(np.int32)


def by_coordinate(coords, feats):
    order = np.lexsort(np.asarray(coords).T[::-1])
    return np.asarray(coords)[order], np.asarray(feats)[order]


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for key in expected:
        np.testing.assert_array_equal(actual[key], expected[key], err_msg=key)
