"""`torch.compile`, pytrees and the meta device."""

import shutil
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree

import sparse3d
from sparse3d import SparseTensor
from sparse3d._compile.attributes import TRACES_TENSORS
from sparse3d.compat._trellis_convolution import WEIGHTS
from support.oracle import random_sites


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


def cloud(rows, dtype=torch.int32):
    coords = torch.from_numpy(random_sites(np.random.default_rng(rows), rows)).to(dtype)
    return SparseTensor(torch.randn(rows, 4, requires_grad=True), coords)


def stack():
    return nn.Sequential(
        sparse3d.SparseConv3d(4, 8, 3),
        sparse3d.SparseReLU(),
        sparse3d.SparseInverseConv3d(8, 6, 3, groups=2),
        sparse3d.SparseSiLU(),
        sparse3d.SparseConv3d(6, 4, 3, bias=False),
    )


def results(function, model, x):
    y = function(x)
    return (
        y.coords,
        y.feats,
        torch.autograd.grad(y.feats.square().sum(), [x.feats, *model.parameters()]),
    )


@pytest.mark.parametrize("kernel", [[3, 3, 3], [2, 1, 3]])
@pytest.mark.slow
def test_opcheck(backend, kernel):
    x, operators = cloud(30), torch.ops.sparse3d
    where = x.coords, kernel, [1, 2, 1]
    weight = torch.randn(2, 3, np.prod(kernel), 2, requires_grad=True)
    bias, outputs = torch.randn(6, requires_grad=True), torch.randn(30, 6, requires_grad=True)
    for operator, arguments in [
        (operators.gather_multiply, (x.feats, weight, bias, *where, False)),
        (operators.gather_multiply, (x.feats, weight, None, *where, True)),
        (operators.weight_gradient, (outputs, x.feats, *where, 2)),
        (operators.bias_gradient, (outputs,)),
        (operators.snapshot, (x.coords,)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backwards", [False, True])
def test_the_operators_have_right_derivatives(backwards):
    coords = cloud(200).coords[:40]

    def product(feats, weight):
        return torch.ops.sparse3d.gather_multiply(
            feats, weight, None, coords, [2, 3, 3], [1] * 3, backwards
        )

    inputs = [
        torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(40, 2), (1, 3, 18, 2)]
    ]
    assert torch.autograd.gradcheck(product, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("built", ["outside", "inside"])
@pytest.mark.slow
def test_a_submanifold_stack_is_one_graph_for_every_size(searches, built, dtype):
    model = stack()

    def residual(x):
        return model(x) + x

    options = {"backend": "aot_eager", "fullgraph": TRACES_TENSORS, "dynamic": True}
    whole = torch.compile(residual, **options)
    from_parts = torch.compile(
        lambda feats, coords: residual(SparseTensor(feats, coords)), **options
    )
    for call, rows in enumerate([50, 4, 2, 71]):
        x, twin = cloud(rows, dtype), cloud(rows, dtype)
        searches.clear()
        with torch._dynamo.config.patch(error_on_recompile=call > 0 and TRACES_TENSORS):
            if built == "outside":
                actual = results(whole, model, x)
            else:
                actual = results(
                    lambda x, twin=twin: from_parts(x.feats, twin._coordinates._coords), model, x
                )
        assert len(searches) == 1
        assert_close(actual, results(residual, model, x))


@pytest.mark.parametrize("layer", [sparse3d.SparseReLU(), sparse3d.SparseConv3d(4, 4, 3)])
@pytest.mark.slow
def test_one_graph_is_made_or_refused_with_the_remedy(layer):
    compiled, x = torch.compile(layer, backend="aot_eager", fullgraph=True), cloud(20)
    if not TRACES_TENSORS:
        with pytest.raises(RuntimeError, match="Upgrade it, or omit fullgraph"):
            compiled(x)
    else:
        assert_close(compiled(x).feats, layer(x).feats)


@pytest.mark.slow
def test_compiled_code_assigns_feats_and_keeps_a_users_attributes():
    def doubled(x):
        y = x.replace(x.feats)
        y.feats, y.stage = 2 * x.feats, 1
        return y.replace(y.feats + 1)

    x = cloud(20)
    x.label = "chair"
    y = torch.compile(doubled, backend="eager", fullgraph=TRACES_TENSORS)(x)
    assert_close(y.feats, 2 * x.feats + 1)
    assert (y.label, y.stage) == ("chair", 1)


def test_the_operators_stay_out_of_cuda_graphs_where_pytorch_can_be_told():
    wanted = {tag for name, tag in torch.Tag.__members__.items() if name == "cudagraph_unsafe"}
    for name in ("gather_multiply", "weight_gradient", "snapshot"):
        assert wanted <= set(getattr(torch.ops.sparse3d, name).default.tags)


@pytest.mark.slow
@pytest.mark.parametrize("moves_saved_tensors", [False, True])
@pytest.mark.parametrize("through", [torch.Tensor.numpy, torch.Tensor.detach])
def test_the_backward_pass_keeps_the_coords_of_the_forward_pass(through, moves_saved_tensors):
    model, x = stack(), cloud(60)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=TRACES_TENSORS)
    expected = results(model, model, x)[1:]

    def edited(x):
        pack = torch.clone if moves_saved_tensors else torch.detach
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            y = compiled(x)
        through(x.coords)[:, 1] *= 2
        return y

    assert_close(results(edited, model, x)[1:], expected)


@pytest.mark.slow
def test_a_compiled_bias_gradient_has_the_same_bits_on_any_threads():
    layer, before = sparse3d.SparseConv3d(1, 1, 1), torch.get_num_threads()
    x = SparseTensor.full((0, 0, 0, 39, 49, 49), (1, 1), 1.0)
    out = torch.compile(layer, backend="aot_eager", fullgraph=TRACES_TENSORS)(x).feats
    try:
        for grad in torch.randn(4, *out.shape):  # One sum may round alike by chance.
            sums = set()
            for threads in (1, 2, 3):
                torch.set_num_threads(threads)
                sums.add(torch.autograd.grad(out, layer.bias, grad, True)[0].item())
            assert len(sums) == 1
    finally:
        torch.set_num_threads(before)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:indices has duplicate")
def test_a_compiled_trellis_layer_treats_duplicates_as_an_eager_one():
    layer, x = WEIGHTS["SpconvWeights"](3, 4, 2, 3, subm=True), cloud(60)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=TRACES_TENSORS)
    for coords in (x.coords, x.coords // 2):
        x = SparseTensor(x.feats, coords)
        assert_close(results(compiled, layer, x), results(layer, layer, x))


@pytest.mark.slow
def test_compiled_code_sees_other_coords_and_shares_eager_maps(searches):
    model = stack()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=TRACES_TENSORS, dynamic=True)
    x, _ = sparse3d.voxelize(torch.rand(200, 3), torch.randn(200, 4), 0.2)
    assert_close(model(x).feats, compiled(x).feats)
    assert len(searches) == 1
    x.coords[:, 1] *= 2
    assert_close(compiled(x).feats, model(SparseTensor(x.feats, x.coords.clone())).feats)
    x.coords = torch.zeros_like(x.coords)
    with pytest.raises(ValueError, match="merge_duplicates"):
        compiled(x)


@pytest.mark.slow
def test_a_compiled_unet_is_right_on_new_clouds():
    model = sparse3d.SparseUNet(4, 2, (4, 8))
    compiled = torch.compile(model, backend="aot_eager", dynamic=True)
    for x in (cloud(80), cloud(81), cloud(80)):
        x.coords[:, 1:] = x.coords[:, 1:] + torch.randint(5, (3,), dtype=torch.int32)
        assert_close(results(compiled, model, x), results(model, model, x), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(
    shutil.which("cl" if sys.platform == "win32" else "g++") is None,
    reason="Inductor needs a C++ compiler",
)
@pytest.mark.slow
def test_inductor_under_autocast():
    model, x = stack(), cloud(60)
    compiled = torch.compile(model, fullgraph=TRACES_TENSORS, dynamic=True)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(x).feats, model(x).feats)


def test_tensors_are_pytrees():
    x = cloud(10)
    tree = {"sparse": x, "rows": sparse3d.VarLenTensor(x.feats, [slice(0, 3), slice(3, 10)])}
    assert [leaf is x.feats for leaf in _pytree.tree_leaves(tree)] == [True, True]
    doubled = _pytree.tree_map(torch.add, tree, _pytree.tree_map(torch.clone, tree))
    assert doubled["sparse"].coords is x.coords
    assert doubled["rows"].seqlen.tolist() == [3, 7]
    assert_close(doubled["sparse"].feats, 2 * x.feats)
    assert _pytree.tree_map(lambda leaf: leaf.to("meta"), x).coords.is_meta
    with pytest.raises(ValueError, match="(?i)mismatch"):
        _pytree.tree_map(torch.add, x, SparseTensor(x.feats, x.coords + 1))


def test_layers_built_on_the_meta_device():
    def build():
        block = sparse3d.transformer.ModulatedSparseTransformerBlock(8, 2, share_mod=True)
        return nn.ModuleList([sparse3d.SparseUNet(4, 2, (4, 8)), block])

    with torch.device("meta"):
        hollow = build()
    real, x = build(), cloud(50)
    assert all(parameter.is_meta for parameter in hollow.parameters())
    assert hollow[0](x.to("meta")).feats.shape == (50, 2)
    hollow.to_empty(device="cpu").load_state_dict(real.state_dict())
    assert_close(hollow[0](x).feats, real[0](x).feats)


def test_a_gradient_penalty_through_a_unet():
    model, x = sparse3d.SparseUNet(4, 1, (3, 4)).double(), cloud(40)
    feats = x.feats.detach().double().requires_grad_()
    assert torch.autograd.gradgradcheck(
        lambda f: model(x.replace(f)).feats, [feats], fast_mode=True
    )


@pytest.mark.parametrize(("axes", "kernel_shape"), [(1, "box"), (2, "cross"), (4, "cross")])
def test_other_axes_and_crosses_stay_in_one_graph(axes, kernel_shape):
    model = getattr(sparse3d, f"SparseConv{axes}d")(4, 4, 3, kernel_shape=kernel_shape)
    settings = {"kernel_shape": "cross", "kernel_size": 3} if kernel_shape == "cross" else {}

    def twice(x):
        return sparse3d.sparse_conv(model(x), model.weight, **settings)

    compiled = torch.compile(twice, backend="aot_eager", fullgraph=TRACES_TENSORS)
    for rows in (5, 7):
        coords = torch.from_numpy(random_sites(np.random.default_rng(0), rows, (4, 2, 2, 2)[:axes]))
        x = SparseTensor(torch.randn(rows, 4, requires_grad=True), coords)
        assert_close(results(compiled, model, x), results(twice, model, x))
