"""PyTorch's own functions and modules on the tensor classes."""

import operator

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import sparse3d
from sparse3d import SparseTensor, VarLenTensor
from sparse3d._compile.attributes import TRACES_TENSORS
from sparse3d._interop.functions import _KINDS
from support.frontends import front_end
from support.fusing import assert_agree, network, work_of
from support.oracle import random_sites

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv, operator.pow]
ACTIVATIONS = [
    *(getattr(nn, name)() for name in ("ReLU", "ReLU6", "LeakyReLU", "PReLU", "RReLU", "ELU")),
    *(getattr(nn, name)() for name in ("CELU", "SELU", "GELU", "SiLU", "Mish", "Tanh", "Sigmoid")),
    *(getattr(nn, f"Hard{name}")() for name in ("tanh", "swish", "sigmoid", "shrink")),
    *(getattr(nn, f"Soft{name}")() for name in ("plus", "sign", "shrink")),
    *(nn.Tanhshrink(), nn.LogSigmoid(), nn.Threshold(0.1, 2), nn.Dropout(), nn.AlphaDropout()),
    *(nn.PReLU(4), F.sigmoid, F.tanh, F.dropout, torch.relu, torch.special.expit),
    lambda x: torch.abs(input=x),
    lambda x: torch.clamp(x, min=-0.5, max=0.5),
    lambda x: torch.where(torch.gt(x, 0), x, 2 * x),
    lambda x: torch.max(x, -x),
    lambda x: torch.add(x, other=x, alpha=3),
]


def cloud(rows=12, seed=0, channels=4):
    rng = np.random.default_rng(seed)
    feats = torch.tensor(rng.normal(size=(rows, channels)), dtype=torch.float32)
    return SparseTensor(feats, torch.from_numpy(random_sites(rng, rows, (3, 3, 3))), (2,), scale=2)


def seeded(function, *args):
    torch.manual_seed(0)
    return function(*args)


@pytest.mark.parametrize("rows", [0, 12])
@pytest.mark.parametrize("function", ACTIVATIONS)
def test_an_element_wise_function_acts_on_the_features(function, rows):
    x = cloud(rows)
    feats = x.feats.requires_grad_()
    y, expected = seeded(function, x), seeded(function, feats)
    assert type(y) is SparseTensor and y._sites is x._sites and y.scale == x.scale
    assert torch.equal(y.feats, expected)
    assert_close(*(torch.autograd.grad(out.square().sum(), feats) for out in (y.feats, expected)))


def test_every_listed_function_treats_each_value_alone():
    """Whatever takes one to three arrays must commute with a shuffle of all the values."""
    values, order, checked = torch.rand(3, 12, 4) * 0.8 + 0.1, torch.randperm(48), 0
    x, random = cloud(), {"dropout", "alpha_dropout", "rrelu"}
    for function, kind in _KINDS.items():
        if kind != "element-wise" or function.__name__ in random:
            continue
        for count in (1, 2, 3):
            try:
                expected = function(*values[:count])
            except (TypeError, RuntimeError):
                continue
            shuffled = [x.replace(each.flatten()[order].view(12, 4)) for each in values[:count]]
            actual = function(*shuffled).feats.flatten()
            assert_close(actual, expected.flatten()[order], equal_nan=True, msg=str(function))
            checked += 1
            break
    assert checked > 150


def test_the_class_and_layout_stay():
    class Own(VarLenTensor):
        pass

    y = torch.exp(Own(torch.zeros(3, 2), [slice(0, 1), slice(1, 3)]))
    assert type(y) is Own and y.seqlen.tolist() == [1, 2] and y.feats.eq(1).all()


@pytest.mark.parametrize(
    "edit", [torch.relu_, F.relu_, nn.ReLU(True), lambda x: torch.clamp(x, min=0, out=x)]
)
def test_in_place_forms_edit_the_features(edit):
    x = cloud()
    feats, expected = x.feats, x.feats.relu()
    assert edit(x) is x and x.feats is feats and torch.equal(feats, expected)


@pytest.mark.parametrize("shape", [(), (4,), (1, 4), (2, 4), (2, 1), (12, 4), (12, 1)])
def test_a_dense_operand_means_what_it_does_in_arithmetic(shape):
    x, dense = torch.abs(cloud()), torch.rand(shape) + 0.5
    rows = dense[x.coords[:, 0].long()] if shape[:1] == (2,) else dense
    functions = torch.add, torch.sub, torch.mul, torch.div, torch.pow
    for op, function in zip(ARITHMETIC, functions, strict=True):
        for form in (op, function):
            assert_close(form(dense, x).feats, op(rows, x.feats))
            assert_close(form(x, dense).feats, op(x.feats, rows))
    assert_close((nn.Parameter(dense) * x).feats, rows * x.feats)
    total, before = dense, dense.clone()
    total += x
    assert_close((total.feats, dense), (rows + x.feats, before))


def test_operands_must_be_on_the_same_sites():
    x, other = cloud(), cloud(seed=1)
    for call in (torch.maximum, lambda *both: torch.cat(both, 1)):
        with pytest.raises(ValueError, match="same coords"):
            call(x, other)
    gate = SparseTensor(torch.rand(12, 1), x.coords.clone())
    assert_close(torch.mul(gate, x).feats, gate.feats * x.feats)


@pytest.mark.parametrize("join", [torch.cat, torch.concat, torch.concatenate])
@pytest.mark.parametrize("dim", [(), (0,), (1,), (-1,), (-2,)])
def test_cat_is_sparse_cat(join, dim):
    x = cloud()
    actual, expected = join([x, -x], *dim), sparse3d.sparse_cat([x, -x], *dim)
    assert (actual.shape, actual.scale) == (expected.shape, expected.scale)
    assert_close((actual.feats, actual.coords), (expected.feats, expected.coords))


def test_cat_takes_keywords():
    x = cloud()
    assert torch.cat(tensors=(x, x), dim=1).shape == torch.concatenate([x, x], axis=1).shape
    assert torch.cat((x, x), dim=1).shape == (2, 8)


@pytest.mark.parametrize(
    "call",
    [
        *(torch.sum, torch.max, torch.where, torch.flatten, torch.zeros_like, F.normalize),
        *(nn.Linear(4, 4), nn.LayerNorm(4), nn.BatchNorm1d(4), nn.Softmax(1), nn.Dropout1d()),
        lambda x: torch.max(x, 1),
        lambda x: torch.stack([x, x]),
        lambda x: torch.equal(x, x),
        lambda x: torch.cat([x, x.feats], 1),
        lambda x: torch.exp(x, out=torch.empty(12, 4)),
        lambda x: torch.zeros(12, 4).add_(x),
        lambda x: F.mse_loss(x, x),
    ],
)
def test_any_other_function_names_the_features(call):
    with pytest.raises(TypeError, match=r"x\.feats"):
        call(cloud())


def test_equality_and_hashing_go_by_identity():
    x = cloud()
    twin = x.replace(x.feats)
    assert (x == x, x == twin, x == x.feats, x.feats == x) == (True, False, False, False)
    assert (x != twin) is True and (x.feats != x) is True
    assert {x: 1, twin: 2}[x] == 1 and [x.feats, twin, x].index(x) == 2


def residual(net, x):
    y = F.leaky_relu(torch.add(net.first(x), x), 0.2)
    return torch.relu(net.last(F.dropout(torch.cat([y, x], 1), training=net.training)))


def residual_network():
    first, last = sparse3d.SparseConv3d(4, 4, 3), sparse3d.SparseConv3d(8, 4, 3)
    return network(front_end("torch"), residual, first=first, last=last)


def test_a_fused_model_takes_them_as_steps():
    fe, net, x = front_end("torch"), residual_network(), cloud(30)
    fused = sparse3d.fuse(net, cloud())
    assert_agree(fe, fused(x), net(x))
    assert work_of(fe, fused, x) == {"product": 2, "sum": 1, "leaky_relu": 1, "join": 1, "relu": 1}


@pytest.mark.slow
def test_they_compile_to_one_graph():
    torch.compiler.reset()
    net = residual_network()

    def model(x):
        return nn.functional.gelu(torch.tanh(net(x))) ** 2

    compiled = torch.compile(model, backend="aot_eager", fullgraph=TRACES_TENSORS, dynamic=True)
    for rows in (12, 30):
        assert_close(compiled(cloud(rows)).feats, model(cloud(rows)).feats)


@pytest.mark.slow
def test_dense_operands_compile_on_either_side():
    torch.compiler.reset()
    x, dense = torch.abs(cloud()), torch.rand(2, 4) + 0.5

    def model(x, dense):
        return [y.feats for y in (dense + x, dense - x, x - dense, dense / x, x / dense, dense**x)]

    assert_close(torch.compile(model, backend="eager")(x, dense), model(x, dense))
