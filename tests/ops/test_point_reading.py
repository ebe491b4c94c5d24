"""Reading voxels at points: any number of axes, scales, and derivatives in the positions."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from torch.autograd import forward_ad

import sparse3d
from sparse3d._arrays.framework import TORCH
from sparse3d._arrays.plan_ops import DevicePlanOps
from support.frontends import EPSILON, front_end


def scene(seed, axes, points=12):
    """Unsorted sites in two samples, their features, and positions in voxels with their samples."""
    rng = np.random.default_rng(seed)
    cells = np.argwhere(rng.random((2, *[3] * axes)) < 0.6) - [0, *[1] * axes]
    coords, batch = rng.permutation(cells), rng.integers(0, 2, points)
    # Off the centres, where the reading has kinks.
    positions = rng.integers(-2, 2, (points, axes)) + 0.5 + rng.uniform(0.1, 0.9, (points, axes))
    return coords, rng.standard_normal((len(coords), 2)), positions, batch


def by_formula(coords, feats, positions, batch, normalize=True):
    """Every site's tent function at every position, for PyTorch to differentiate."""
    tents = (1 - (positions[:, None] - torch.tensor(coords[:, 1:] + 0.5)).abs()).relu().prod(2)
    weights = tents * torch.tensor(batch[:, None] == coords[:, 0])
    return (weights / weights.sum(1, keepdim=True).clamp(1e-12) if normalize else weights) @ feats


@given(st.integers(0, 2**16), st.integers(1, 4), st.booleans())
def test_values_and_gradients_against_the_formula(fe, seed, axes, normalize):
    coords, feats, positions, batch = scene(seed, axes)
    scale, size = np.array([2, 1, 0.5, 3][:axes]), np.array([0.1, 2, 1, 5][:axes])
    x = fe.SparseTensor(fe.array(feats), fe.array(coords), (2,), scale=scale)
    operands, cotangent = [feats, positions * size * scale + 7], np.cos(positions[:, :1] + [0, 1])
    options = {"origin": 7, "batch": batch, "follow_scale": True, "normalize": normalize}
    out, grads = fe.vjp(
        lambda f, p: fe.devoxelize(x.replace(f), p, size, **options),
        [fe.array(each) for each in operands],
        fe.array(cotangent),
    )
    expected, expected_grads = front_end("torch").vjp(
        lambda f, p: by_formula(coords, f, (p - 7) / torch.tensor(size * scale), batch, normalize),
        [torch.tensor(each) for each in operands],
        torch.tensor(cotangent),
    )
    for ours, theirs in zip([out, *grads], [expected, *expected_grads], strict=True):
        assert_allclose(fe.numpy(ours), theirs, atol=1e-11)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_narrow_features_give_positions_a_float32_gradient(fe, backend, dtype):
    coords, feats, positions, batch = scene(0, 3, 50)
    x = fe.SparseTensor(fe.array(feats, dtype), fe.array(coords))
    points = fe.array(positions, "float32")
    out, (grad,) = fe.vjp(lambda p: fe.devoxelize(x, p, 1, batch=batch), [points])
    _, (expected,) = front_end("torch").vjp(
        lambda p: by_formula(coords, torch.tensor(fe.numpy(x.feats)), p, batch),
        [torch.tensor(fe.numpy(points))],
    )
    assert (fe.dtype_name(out), fe.dtype_name(grad)) == (dtype, "float32")
    assert_array_equal(fe.numpy(out), fe.numpy(fe.devoxelize(x, fe.numpy(points), 1, batch=batch)))
    assert_allclose(fe.numpy(grad), expected, atol=EPSILON["float32"] * float(expected.abs().max()))


def test_grid_gradients_are_those_of_dense_sampling(fe):
    rng = np.random.default_rng(0)
    dense, grid = rng.random((2, 3, 4, 5, 6)), rng.uniform(-1, (5, 6, 7), (2, 300, 3))
    x = fe.SparseTensor.from_dense(fe.array(dense))
    for normalize, padding in [(False, "zeros"), (True, "border")]:
        grid = np.clip(grid, 0, (4, 5, 6)) if normalize else grid

        def ours(grid, normalize=normalize):
            return fe.grid_sample_3d(x.feats, x.coords, dense.shape, grid, normalize=normalize)

        def theirs(grid, padding=padding):
            unit = (grid / torch.tensor([2, 2.5, 3]) - 1).flip(2)[:, None, None]
            sample = torch.nn.functional.grid_sample
            return sample(torch.tensor(dense), unit, "bilinear", padding, False)[:, :, 0, 0].mT

        out, (grad,) = fe.vjp(ours, [fe.array(grid)])
        expected, (expected_grad,) = front_end("torch").vjp(theirs, [torch.tensor(grid)])
        assert_allclose(fe.numpy(out), expected, atol=1e-12)
        assert_allclose(fe.numpy(grad), expected_grad, atol=1e-12)


@pytest.mark.parametrize(
    ("cells", "positions", "expected"),
    [
        ([0, 1, 2], [0.5, 1.5, 2.5], [2, 6, 0]),  # On a centre, the slope above it.
        ([0, 1, 2], [-0.5, 0.2, 9, 1e30], [0, 0, 0, 0]),
        ([], [0.7], [0]),
        ([0], [], []),
    ],
)
def test_gradients_at_the_edges(fe, cells, positions, expected):
    coords = fe.array(np.int32([[0, cell] for cell in cells]).reshape(-1, 2))
    x = fe.SparseTensor(fe.array(3.0 ** np.array(cells), "float32"), coords, (1,))
    points = fe.array(np.reshape(positions, (-1, 1)), "float32")
    assert fe.list(fe.vjp(lambda p: fe.devoxelize(x, p, 1), [points])[1][0]) == expected


def test_a_list_of_clouds_is_read_in_order_with_a_gradient_for_each(fe):
    feats, coords = fe.array([1, 3, 10, 50], "float32"), fe.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    x = fe.SparseTensor(feats, coords)
    clouds = [fe.array([[1.0]], "float32"), fe.array([[0.75], [1.25]], "float32")]
    out, grads = fe.vjp(lambda *each: fe.devoxelize(x, list(each), 1, mode="linear"), clouds)
    assert (fe.list(out), list(map(fe.list, grads))) == ([2, 20, 40], [[2], [40, 40]])
    with pytest.raises(ValueError, match="as many clouds"):
        fe.devoxelize(x, clouds[:1], 1)
    with pytest.raises(ValueError, match="each axis of x"):
        fe.devoxelize(x, np.zeros((1, 3)), 1, batch=np.array([0]))
    with pytest.raises(ValueError, match="Use devoxelize"):
        fe.grid_sample_3d(feats, coords, (1, 2, 2, 2), fe.array(np.zeros((2, 1, 3)), "float32"))


def test_following_the_scale_of_a_strided_tensor(fe):
    points = np.random.default_rng(0).integers(500, 540, (300, 3)) * 0.1
    x, _ = fe.voxelize(points, points, 0.1)
    coarse = fe.SparseDownsample((3, 2, 1))(x)
    voxel_of_point = fe.numpy(fe.voxelize(points, None, 0.1, onto=coarse)[1])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        read = fe.devoxelize(coarse, points, 0.1, mode="nearest", follow_scale=True)
        assert_array_equal(fe.numpy(read), fe.numpy(coarse.feats)[voxel_of_point])
        followed = fe.devoxelize(coarse, points, 0.1, follow_scale=True)
        by_own_size = fe.devoxelize(coarse, points, (0.3, 0.2, 0.1))
        assert_allclose(fe.numpy(followed), fe.numpy(by_own_size), 1e-6)
        assert not any(fe.list(fe.devoxelize(coarse, points, 0.1, follow_scale=False)))
        assert not any(fe.list(fe.devoxelize(coarse, -points, 0.1)))  # No scale would help these.
    with pytest.warns(UserWarning, match="follow_scale=True") as caught:
        assert not any(fe.list(fe.devoxelize(coarse, points, 0.1)))
    assert caught[0].filename == __file__


def test_only_a_stark_difference_brings_the_warning(fe):
    points = np.random.default_rng(0).uniform(0, 1, (500, 3)) * (4, 4, 5)
    x, _ = fe.voxelize(points, None, 0.5, scale=2)
    with pytest.warns(UserWarning, match=r"of 500 points read zeros. x has scale \(2, 2, 2\)"):
        fe.devoxelize(x, points, 0.5)  # The points near the origin read other voxels.
    cropped, _ = fe.voxelize(points, None, 0.25, scale=2, bounds=(0, (4, 4, 2)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert 0 in fe.list(fe.devoxelize(cropped, points, 0.5))


def torch_reading(axes=2, **options):
    coords, feats, positions, batch = scene(1, axes, 5)

    def read(feats, points):
        x = sparse3d.SparseTensor(feats, torch.tensor(coords))
        return sparse3d.devoxelize(x, points, 1, batch=batch, **options)

    return read, [torch.tensor(each, requires_grad=True) for each in (feats, positions)]


@pytest.mark.parametrize("normalize", [True, False])
def test_second_derivatives_in_torch(normalize):
    read, operands = torch_reading(normalize=normalize)
    assert torch.autograd.gradcheck(read, operands)
    assert torch.autograd.gradgradcheck(read, operands)


def test_forward_mode_in_the_positions():
    read, (feats, points) = torch_reading()
    feats, tangent = feats.detach(), points.detach().cos()
    _, expected = torch.autograd.functional.jvp(lambda p: read(feats, p), points, tangent)
    with forward_ad.dual_level():
        out = read(feats, forward_ad.make_dual(points.detach(), tangent))
        torch.testing.assert_close(forward_ad.unpack_dual(out).tangent, expected)


def test_edits_after_the_forward_pass_change_no_gradient():
    read, operands = torch_reading()
    expected = torch.autograd.grad(read(*operands).sum(), operands)
    feats, points = (each.clone() for each in operands)
    out = read(feats, points)
    feats.zero_(), points.zero_()
    torch.testing.assert_close(torch.autograd.grad(out.add_(1).sum(), operands), expected)


def test_a_penalty_on_the_slope_trains_alike_in_mlx():
    fe, (read, operands) = front_end("mlx"), torch_reading(3)
    (coords, *_, batch), mx = scene(1, 3, 5), fe.xp
    (slopes,) = torch.autograd.grad(read(*operands).square().sum(), operands[1], create_graph=True)
    expected = torch.autograd.grad(slopes.square().sum(), operands)

    def energy(feats, points):
        x = fe.SparseTensor(feats, fe.array(coords))
        return fe.devoxelize(x, points, 1, batch=batch).square().sum()

    arrays = [fe.array(each.detach().numpy()) for each in operands]
    grads = mx.grad(lambda *both: mx.grad(energy, 1)(*both).square().sum(), (0, 1))(*arrays)
    for ours, theirs in zip(grads, expected, strict=True):
        assert_allclose(fe.numpy(ours), theirs, atol=1e-10)
    _, (rise,) = mx.jvp(lambda p: energy(arrays[0], p), arrays[1:], [mx.ones_like(arrays[1])])
    assert_allclose(fe.numpy(rise), slopes.detach().sum(), atol=1e-12)


def test_planning_on_a_device_gives_the_same(monkeypatch):
    def results():
        coords, _, positions, batch = scene(0, 4, 300)
        read, operands = torch_reading(4)
        arrays = [*torch.autograd.grad(read(*operands).square().sum(), operands)]
        labels = torch.arange(600).reshape(300, 2) % 7
        for reduce in ("mode", "first", "min"):
            for options in ({"bounds": (-1, 2), "scale": 2}, {"onto": torch.tensor(coords)}):
                x, rows = sparse3d.voxelize(
                    positions, labels, 1, batch=batch, reduce=reduce, **options
                )
                arrays += [x.feats, x.coords, rows]
        return x._sites.ops, arrays

    on_device = DevicePlanOps(torch.device("cpu"))
    with sparse3d.use_backend("portable"):
        _, expected = results()
        monkeypatch.setattr(type(TORCH), "plan_ops", lambda self, like: on_device)
        ops, actual = results()
    assert ops == on_device
    torch.testing.assert_close(actual, expected)


def test_bounds_place_the_grid_again_and_are_missed_aloud(fe):
    points, feats = fe.array([[-0.9], [0.1]], "float32"), fe.array([[1], [2]], "float32")
    x, _ = fe.voxelize(points, feats, 0.5, bounds=(-1, 1))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        again, _ = fe.voxelize(points, feats, 0.5, bounds=(-1, 1), onto=x)
        read = fe.devoxelize(x, points, 0.5, mode="nearest", bounds=(-1, 1))
    assert fe.list(again.feats) == fe.list(read) == [1, 2]
    with pytest.warns(UserWarning, match="bounds= or origin=") as caught:
        fe.voxelize(points, feats, 0.5, onto=x)
        fe.devoxelize(x, points, 0.5)
    assert [warning.filename for warning in caught] == [__file__] * 2
