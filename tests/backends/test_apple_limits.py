"""What Apple's GPUs refuse or do badly, met on a CPU."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from sparse3d._backends import portable
from sparse3d_shared import use_backend
from support.accuracy_cases import check_non_finite_values_reach_only_their_neighbours
from support.apple_limits import apple_limits  # noqa: F401
from support.frontends import front_end
from support.oracle import check_layer, line, random_sites


def test_the_limits_are_in_force():
    mlx, sparse3d = front_end("mlx"), front_end("torch").api
    mx = mlx.xp
    with pytest.raises(ValueError, match="float64"):
        mlx.sparse([1], line(0)).double()
    with pytest.raises(ValueError, match="float64"):
        mx.array(np.ones(1), mx.float64) * 2
    with pytest.raises(ValueError, match="scatter"):
        mx.zeros(2, mx.int64)[mx.array([0])] = mx.ones(1, mx.int64)
    with pytest.raises(TypeError, match="float64"):
        sparse3d.SparseTensor(torch.ones(1, 1), torch.from_numpy(line(0))).double()


def test_64_bit_labels_become_dense(fe):
    labels = np.array([[2**40 + 1], [-3]])
    x = fe.SparseTensor(fe.array(labels), fe.array(line(2, 0)))
    assert fe.dtype_name(x.to_dense()) == "int64"
    assert_array_equal(fe.numpy(x.to_dense()).ravel(), [-3, 0, 2**40 + 1])


def test_layers_need_no_float64(fe):
    points = np.random.default_rng(0).random((50, 3))
    with use_backend("portable"):
        x, _ = fe.voxelize(fe.array(points, "float32"), fe.array(points, "float32"), 0.25)
        for layer in (fe.SparseConv3d(3, 3, 3), fe.SparseBatchNorm(3), fe.SparseAvgPool3d(2)):
            _, (grad,) = fe.vjp(lambda feats, f=layer: f(x.replace(feats)).feats, [x.feats])
            assert np.isfinite(fe.numpy(grad)).all()


@pytest.fixture
def padding(monkeypatch):
    """PyTorch's `portable`, with the shapes that it gives MPS."""
    monkeypatch.setattr(portable, "_pads_shapes", lambda like: True)
    with use_backend("portable"):
        yield front_end("torch")


@pytest.mark.parametrize(("rows", "dtype"), [(1, "float32"), (64, "float16"), (150, "float32")])
def test_padded_shapes_change_no_result(padding, monkeypatch, rows, dtype):
    monkeypatch.setattr(portable, "_CHUNK_ROWS", 64)
    coords = random_sites(np.random.default_rng(0), rows)
    check_layer(padding, coords, (5, 3), 3, dtype=dtype)
    check_layer(padding, coords, (4, 6), 2, True, dtype, groups=2, stride=2)
    check_non_finite_values_reach_only_their_neighbours(padding, dtype)


def test_similar_clouds_share_their_shapes(padding):
    shapes = set()

    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function.__name__ in ("index_select", "matmul", "index_add_", "add_"):
                tensors = filter(torch.is_tensor, arguments)
                shapes.add((function.__name__, *(tensor.shape for tensor in tensors)))
            return function(*arguments, **(options or {}))

    for rows in range(520, 540):
        x = padding.sparse(np.ones((rows, 2)), random_sites(np.random.default_rng(rows), rows))
        layer = padding.SparseConv3d(2, 2, 3).requires_grad_(False)
        with Noting():
            layer(x)
    assert 4 <= len(shapes) <= 20
