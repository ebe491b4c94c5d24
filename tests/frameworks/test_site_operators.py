"""Layers that change the sites, inside one compiled or exported graph."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparse3d as s
from sparse3d._compile.attributes import TRACES_SITES
from support.site_models import MODELS, WIDTH, OnArrays, arrays_of, cloud, conv, inverse, transposed

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not TRACES_SITES, reason="This PyTorch runs them between graphs"),
]
ROWS = {0: torch.export.Dim.DYNAMIC} if TRACES_SITES else None
# Two rows that one coarse voxel holds.
PAIR = (
    torch.tensor([[1.0, 2, -3, 4], [0, -1, 2, 1]]),
    torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]]).int(),
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


def whole(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=True)


def exported(module, **options):
    return torch.export.export(module, cloud(30, low=0), dynamic_shapes=(ROWS, ROWS), **options)


def trained(function, model, feats, coords):
    feats = feats.double().requires_grad_()
    arrays = arrays_of(function(s.SparseTensor(feats, coords)))
    grads = torch.autograd.grad(arrays[0].sin().sum(), [feats, *model.parameters()])
    return arrays, grads, list(model.buffers())


@pytest.mark.parametrize("name", MODELS)
def test_one_graph_trains_on_every_cloud(name):
    model = MODELS[name]().double()
    twin, compiled = copy.deepcopy(model), whole(model)
    for call, arrays in enumerate([cloud(50), cloud(31, 1, samples=(0, 1, 4)), PAIR]):
        with torch._dynamo.config.patch(error_on_recompile=call > 0):
            assert_close(trained(compiled, model, *arrays), trained(twin, twin, *arrays))


@pytest.mark.parametrize("name", ["unet", "pruning", "samples"])
def test_a_saved_program_holds_no_map(name):
    module, file = OnArrays(MODELS[name]()).eval(), io.BytesIO()
    torch.export.save(exported(module), file)
    program = torch.export.load(file)
    assert not program.constants
    for arrays in (cloud(70, 1, samples=(0, 3)), PAIR, cloud(1), cloud(0)):
        assert_close(program.module()(*arrays), module(*arrays))


@pytest.mark.parametrize("strict", [False, True])
def test_a_declared_extent_and_batch_size_hold(strict):
    layers = conv(3, 2, padding=0), transposed(3, 2, output_padding=1)
    module = OnArrays(s.SparseSequential(*layers), spatial_shape=8)
    pooled = OnArrays(s.SparseSequential(*layers, s.SparseGlobalMaxPool()), shape=(5,))
    arrays = cloud(90, 1, side=8, low=0)
    program = exported(module, strict=strict).module()
    assert_close(program(*arrays), module(*arrays))
    assert_close(exported(pooled, strict=strict).module()(*arrays), pooled(*arrays))
    with pytest.raises(ValueError, match="outside the declared spatial_shape"):
        program(*cloud(9))


def test_one_graph_serves_every_declared_grid():
    down, up, pool = conv(3, 2), inverse(3, 2), s.SparseGlobalSumPool()
    grow = transposed(2, 2)

    def function(x):
        y = down(x)
        return pool(up(y) + x), grow(y).to_dense()

    compiled = whole(function)
    for call, (rows, side, batch) in enumerate([(40, 9, 5), (55, 12, 6)]):
        x = s.SparseTensor(*cloud(rows, side=side, low=0), (batch,), spatial_shape=side)
        with torch._dynamo.config.patch(error_on_recompile=call > 0), torch.no_grad():
            assert_close(compiled(x), function(x))


def test_a_result_leaves_the_graph_with_its_links_scale_and_samples(searches):
    before, up = conv(2, 2), inverse(2, 2)
    model = s.SparseSequential(conv(2, 2), conv(3))

    def run(function):
        x = before(s.SparseTensor(*cloud(60), shape=(4,), scale=3))
        return x, function(x)

    (x, actual), (_, expected) = run(whole(model)), run(model)
    assert (actual.scale, len(actual)) == ((12, 12, 12), 4)
    searches.clear()
    undone = up(up(actual) + x)
    assert not searches
    assert_close(arrays_of(undone), arrays_of(up(up(expected) + x)))
    pruned = whole(lambda x: s.sparse_prune(x, x.coords[:, 0] == 0))(s.SparseTensor(*cloud(20)))
    assert len(pruned) == 3


def test_an_edit_of_coords_reaches_no_link():
    down, up = conv(2, 2), inverse(2, 2)

    def edited(feats, coords):
        x = s.SparseTensor(feats, coords.clone())
        y = down(x)
        x.coords[:, 1] += 5
        return arrays_of(up(y))

    assert_close(whole(edited)(*cloud(40)), edited(*cloud(40)))
    y = whole(down)(s.SparseTensor(*cloud(40)))
    y.coords[:, 1] += 1
    with pytest.raises(ValueError, match="has no link"):
        up(y)


def test_a_sum_on_other_sites_is_refused():
    down = conv(1, 1, padding=0)  # It sorts the rows.
    compiled = whole(lambda x: (down(x) + x).feats)
    with pytest.raises(ValueError, match="same coords in the same order"):
        compiled(s.SparseTensor(*cloud(20)))


def test_a_link_from_before_the_graph_is_followed_between_graphs():
    x, up = conv(3, 2, padding=0)(s.SparseTensor(*cloud(40))), inverse(3, 2)
    onto = s.SparseTensor(*cloud(30, 1))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        actual = torch.compile(lambda: up(x, onto=onto), backend="eager")()
    assert_close(actual.feats, up(x, onto=onto).feats)


def test_a_plain_batch_norm_trains_after_a_strided_layer():
    model = s.SparseSequential(conv(2, 2), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 2)).double()
    twin = copy.deepcopy(model)
    assert_close(trained(whole(model), model, *cloud(40)), trained(twin, twin, *cloud(40)))
