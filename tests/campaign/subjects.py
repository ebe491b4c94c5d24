"""What a program runs on: a front end or the spconv adapter, through its public names alone."""

import importlib
import warnings

import numpy as np
from numpy.testing import assert_array_equal

from support.frontends import Torch


class _Subject:
    """A front end that remembers the arrays that steps hand to the product."""

    def __init__(self, fe):
        self.fe, self.lent = fe, []

    def __getattr__(self, name):
        return getattr(self.fe, name)

    def array(self, values, dtype=None):
        return self.lend(self.fe.array(values, dtype))

    def lend(self, array):
        self.lent.append(array)
        return array

    def cast(self, array, dtype):
        return (array.to if self.name == "torch" else array.astype)(getattr(self.xp, dtype))

    def spoil(self, tensors):
        """Change all the geometry that a user can reach."""
        for number, x in enumerate(tensors):
            coords = getattr(x, self.coords_name)
            flipped = self.fe.array(self.numpy(coords)[::-1])
            if number % 2:
                setattr(x, self.coords_name, flipped)
            else:
                coords[:] = flipped
        for array in self.lent:
            array[:] = 0


class Native(_Subject):
    coords_name = "coords"

    def feats(self, x):
        return x.feats

    def replace(self, x, feats):
        return x.replace(feats)

    def inspect(self, x, model):
        sites, samples = model.sites, model.sites.coords[:, 0]
        assert_array_equal(self.numpy(x.coords), sites.coords.astype(np.int32), strict=True)
        assert tuple(x.shape) == (sites.batch_size, model.channels)
        assert tuple(x.spatial_shape) == sites.spatial_shape
        assert x._scale == model.scale
        assert_array_equal(self.numpy(x.seqlen), np.bincount(samples, minlength=sites.batch_size))
        assert_array_equal(self.numpy(x.batch_broadcast_map), samples)
        ones = x.replace(self.fe.array(np.ones((len(samples), 1), np.float32)))
        assert_array_equal(self.numpy(ones.sum(1)), self.numpy(x.seqlen))
        queries = np.concatenate([sites.coords[:40], sites.coords[:40] ^ np.array([0, 0, 1, 1])])
        found = self.sparse_lookup(x, self.array(queries))
        assert_array_equal(self.numpy(found), sites.rows_of(queries))


class Adapter(_Subject):
    """Making one replaces spconv for the rest of the process."""

    coords_name = "indices"

    def __init__(self):
        super().__init__(Torch())
        warnings.filterwarnings("ignore", "indices has duplicate coordinates")
        importlib.import_module("sparse3d.compat").install("spconv")
        self.spconv = importlib.import_module("spconv.pytorch")

    def feats(self, x):
        return x.features

    def replace(self, x, feats):
        return x.replace_feature(feats)

    def inspect(self, x, model):
        assert_array_equal(self.numpy(x.indices), model.indices)
        assert (x.batch_size, list(x.spatial_shape)) == (model.sites.batch_size, model.shape)
