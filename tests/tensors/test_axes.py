"""Tensors of one to four axes: their scale, dense form and stored form."""

import copy
import importlib
import pickle
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.oracle import random_sites

every_axes = pytest.mark.parametrize("axes", [1, 2, 3, 4])


def cloud(fe, axes, **options):
    coords = random_sites(np.random.default_rng(axes), 9, (7, 4, 3, 5)[:axes])
    return fe.sparse(np.arange(1, 19).reshape(9, 2), coords, (3,), **options)


@every_axes
def test_dense_there_and_back(fe, axes):
    x, grid = cloud(fe, axes), (8, 4, 6, 5)[:axes]
    expected = np.zeros((3, *grid, 2))
    expected[tuple(fe.numpy(x.coords).T)] = fe.numpy(x.feats)
    for shape in (grid, list(grid), (3, 2, *grid)):
        assert_array_equal(fe.numpy(x.to_dense(shape)), np.moveaxis(expected, -1, 1))
    back = fe.SparseTensor.from_dense(x.to_dense(grid), axes=axes)
    assert back.spatial_shape == grid and fe.list(back) == fe.list(fe.sparse_sort(x))
    with pytest.raises(ValueError, match=r"does not hold every site.*sparse_prune"):
        x.to_dense(2)
    with pytest.raises(ValueError, match=r"after the tensor's shape \(3, 2\)"):
        x.to_dense((2, 2, *grid))


@every_axes
def test_lists_and_boxes(fe, axes):
    x = cloud(fe, axes)[:]
    again = fe.SparseTensor.from_tensor_list(*x.to_tensor_list(), axes=axes)
    assert fe.list(again.coords) == fe.list(x.coords)
    box = fe.SparseTensor.full((0,) * axes + (1,) * axes, (1, 1), 1.0)
    assert fe.numpy(box.coords).tolist() == [[0, *cell] for cell in np.ndindex((2,) * axes)]


def test_the_scale_follows_strides_and_prints(fe):
    x = fe.SparseConv2d(2, 2, 2, (2, 1))(cloud(fe, 2))
    y = fe.SparseConvTranspose2d(2, 2, 2, (1, 2))(x)
    assert x.scale == (2, 1) and y.scale == (2, Fraction(1, 2))
    assert "batch_size=3, scale=(2, 1/2)" in repr(y)
    assert "batch_size=?" in repr(fe.sparse([1], [[-1, 0]]))


def test_a_row_mask_names_the_function_that_prunes(fe):
    x = cloud(fe, 3)
    mask = x.feats[:, :1] > 4
    for index in (mask, mask[:, 0], x.replace(mask)):
        with pytest.raises((TypeError, ValueError), match="sparse_prune"):
            x[index]


@every_axes
@pytest.mark.parametrize("kernel_shape", ["box", "cross"])
def test_a_stored_tensor_keeps_its_links(fe, axes, kernel_shape, tmp_path):
    def layer(kind, **options):
        return getattr(fe, f"Sparse{kind}{axes}d")(2, 2, 3, 2, kernel_shape=kernel_shape, **options)

    x = cloud(fe, axes, spatial_shape=8)
    y = layer("ConvTranspose", output_padding=1)(layer("Conv")(x))
    y = y.replace(fe.array(fe.numpy(y.feats), "float32"))
    files = importlib.import_module(f"{fe.api.__name__}.checkpoint")
    prefix = "mlx_" if fe.name == "mlx" else ""
    getattr(files, f"{prefix}save_tensor")(y, tmp_path / "y.safetensors")
    loaded = getattr(files, f"{prefix}load_tensor")(tmp_path / "y.safetensors")
    loaded = loaded.to(y.device) if fe.name == "torch" else loaded
    undo = layer("InverseConv")
    stored_undo = pickle.loads(pickle.dumps(undo))
    for stored in (loaded, pickle.loads(pickle.dumps(y)), copy.deepcopy(y)):
        assert stored.spatial_shape == (8,) * axes and stored.scale == y.scale
        back = stored_undo(stored_undo(stored))
        assert fe.list(back.coords) == fe.list(x.coords)
        assert fe.list(back) == fe.list(undo(undo(y)))


def test_only_what_the_first_format_cannot_hold_has_a_later_one(fe):
    x = cloud(fe, 3)
    tensors = (
        fe.SparseConv3d(2, 2, 3, 2)(x),
        fe.SparseConvTranspose3d(2, 2, 3, 2)(x),
        fe.SparseConv3d(2, 2, 3, 2, kernel_shape="cross")(x),
        fe.SparseConvTranspose3d(2, 2, 3, 2, output_padding=1)(x),
        cloud(fe, 2),
    )
    assert [y.__getstate__()["format"] for y in tensors] == [1, 1, 3, 3, 3]


def test_an_attribute_named_scale_is_kept_apart(fe):
    x = fe.sparse([-1.0], [(0, 0, 0, 0)])
    with pytest.warns(UserWarning, match="hides"):
        x.scale = 0.05
    y = abs(x)
    assert (y.scale, y._scale, fe.list(y.feats)) == (0.05, (1, 1, 1), [1])
