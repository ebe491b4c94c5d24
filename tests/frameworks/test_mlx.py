"""Convolution inside MLX's own transformations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from support.frontends import ON_METAL, backends_for_both, front_end
from support.oracle import line, random_sites

mx = pytest.importorskip("mlx.core")
pytestmark = [pytest.mark.gpu] if ON_METAL else []


@pytest.fixture
def fe():
    return front_end("mlx")


@pytest.fixture
def problem(fe):
    """A function that is linear in each of its first two operands, and the operands."""
    rng = np.random.default_rng(0)
    x = fe.sparse(rng.standard_normal((30, 2)), random_sites(rng, 30, (4, 4, 4)))
    shapes = [(3, 3, 3, 3, 2), (3,), (3, 3, 3, 3, 2)]
    weight, bias, up = (fe.array(rng.standard_normal(shape), "float32") for shape in shapes)

    def function(feats, weight, bias):
        y = fe.sparse_conv3d(x.replace(feats), weight, bias, stride=2)
        return fe.sparse_inverse_conv3d(y, up, stride=2).feats

    return function, [x.feats, weight, bias]


def close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        allowed = 1e-5 * abs(theirs).max().item()
        assert_allclose(np.array(ours), np.array(theirs), 0, allowed, equal_nan=False)


@pytest.mark.parametrize("transform", [mx.compile, mx.checkpoint])
def test_compile_and_checkpoint_on_the_default_backend(problem, transform):
    function, operands = problem

    def gradient(function):
        return mx.grad(lambda *operands: function(*operands).square().sum(), (0, 1, 2))

    transformed = transform(function)
    for inputs in (operands, [2 * operand for operand in operands]):
        close([transformed(*inputs)], [function(*inputs)])
        close(gradient(transformed)(*inputs), gradient(function)(*inputs))
        close(transform(gradient(function))(*inputs), gradient(function)(*inputs))


def test_vmap(problem):
    function, (feats, *rest) = problem
    batched = mx.vmap(lambda feats: function(feats, *rest))(mx.stack([feats, -feats]))
    close(batched, [function(feats, *rest), function(-feats, *rest)])


@pytest.mark.parametrize("name", ["SparseMaxPool3d", "SparseAvgPool3d"])
def test_vmap_of_pooling_and_its_gradient(fe, name):
    rng = np.random.default_rng(0)
    x, pool = (
        fe.sparse(np.zeros((30, 2)), random_sites(rng, 30, (4, 4, 4))),
        getattr(fe, name)(3, 2),
    )
    batch = fe.array(rng.standard_normal((30, 2, 3)), "float32")

    def pooled(feats):
        return pool(x.replace(feats)).feats

    def of_feats(feats):
        return mx.grad(lambda feats: pooled(feats).square().sum())(feats)

    def of_cotangent(feats):
        return mx.vjp(pooled, [batch[..., 0]], [pooled(feats)])[1][0]

    for function in (pooled, of_feats, of_cotangent):
        close(mx.vmap(function, 2)(batch), [function(batch[..., n]) for n in range(3)])


def test_a_traced_cotangent_after_an_untraced_forward_pass(problem):
    function, operands = problem

    def pull_back(cotangent):
        return mx.vjp(function, operands, [cotangent])[1]

    cotangent = mx.ones_like(operands[0])
    close(mx.compile(pull_back)(cotangent), pull_back(cotangent))


@pytest.mark.parametrize("position", [0, 1, 2])
def test_forward_mode(backend, problem, position):
    function, operands = problem

    def of_one(operand):
        return function(*operands[:position], operand, *operands[position + 1 :])

    step = mx.ones_like(operands[position])
    _, tangents = mx.jvp(of_one, [operands[position]], [step])
    close(tangents, [of_one(step) - of_one(0 * step)])


@backends_for_both
def test_second_derivatives_match_pytorch(backend, both):
    (pt, ml), rng = both, np.random.default_rng(0)
    coords = random_sites(rng, 30, (4, 4, 4))
    arrays = [rng.standard_normal(shape) for shape in [(30, 2), (3, 3, 2, 3, 2)]]

    def loss(fe, feats, weight):
        y = fe.sparse_conv3d(fe.SparseTensor(feats, fe.array(coords)), weight, stride=2)
        return fe.sparse_inverse_conv3d(y, weight, stride=2).feats.square().sum()

    def torch_penalty(*leaves):
        grads = pt.xp.autograd.grad(loss(pt, *leaves), leaves, create_graph=True)
        return sum(grad.square().sum() for grad in grads)

    def mlx_penalty(*leaves):
        return sum(g.square().sum() for g in mx.grad(lambda *a: loss(ml, *a), (0, 1))(*leaves))

    _, expected = pt.vjp(torch_penalty, [pt.array(array) for array in arrays])
    _, actual = ml.vjp(mlx_penalty, [ml.array(array) for array in arrays])
    for ours, theirs in zip(actual, expected, strict=True):
        assert_allclose(ml.numpy(ours), pt.numpy(theirs), 1e-9, equal_nan=False)


def test_traced_coords_name_the_remedy(fe):
    layer, x = fe.SparseConv3d(1, 1, 3), fe.sparse([1], line(0))
    with pytest.raises(ValueError, match=r"x\.replace"):
        mx.compile(lambda coords: layer(fe.SparseTensor(x.feats, coords)).feats)(x.coords)


@pytest.mark.slow
def test_training_lowers_the_loss_and_leaves_statistics_to_the_layer(fe, backend):
    from mlx import optimizers

    mx.random.seed(0)
    rng = np.random.default_rng(0)
    x = fe.sparse(rng.standard_normal((100, 2)), random_sites(rng, 100))
    model = fe.nn.Sequential(
        fe.SparseConv3d(2, 8, 3), fe.SparseBatchNorm(8), fe.SparseGELU(), fe.SparseLinear(8, 2)
    )
    model.freeze().unfreeze()
    step = fe.nn.value_and_grad(model, lambda: (model(x) - x).feats.square().mean())
    optimizer, losses = optimizers.AdamW(0.03), []
    for _ in range(30):
        loss, grads = step()
        optimizer.update(model, grads)
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10
    assert set(grads["layers"][1]["bn"]) == {"weight", "bias"}
    assert model.layers[1].bn.num_batches_tracked.item() == 30


def test_mlx_conventions(fe):
    x = fe.SparseTensor(mx.ones((1, 2)), mx.array(line(0)), _scale=2, _spatial_cache={"a": 1})
    assert (x.N, x.shape, type(x.shape), x.device) == (1, (1, 2), tuple, mx.default_device())
    assert (x._scale, x.get_spatial_cache("a")) == ((2, 2, 2), 1)
    assert fe.sparse_cat([x, x.astype(mx.float32)]).shape == (1, 4)


def test_the_bridge_shares_memory():
    from sparse3d_mlx._arrays.bridge import new_output, to_numpy

    array, view = new_output((2, 2), mx.bfloat16)
    view[0, 1] = 0x3F80
    assert array.tolist() == [[0, 1], [0, 0]]
    assert np.shares_memory(view, to_numpy(array))
