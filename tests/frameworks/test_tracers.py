"""A tracer gets the right result or a clear error, and leaves nothing in a cache."""

import gc

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import sparse3d as s
from benchmarks.networks import ADAPTER as spconv
from sparse3d import SparseTensor
from sparse3d._autograd.products import multiply_untracked
from sparse3d._compile.attributes import TRACES_SITES
from sparse3d.compat import _trellis, _trellis_convolution
from sparse3d.compat._spconv.voxels import PointToVoxel
from sparse3d.compat._trellis2.flex_gemm import sparse_submanifold_conv3d
from sparse3d_shared._core.cache import Cache
from support.adapting import random_coords

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
ROWS, WIDTH, REFUSAL = 30, 12, "cannot be traced through"


def arrays(seed):
    coords = random_coords(seed, ROWS, (4, 4, 4))
    feats = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(seed))
    return feats, torch.from_numpy(coords[np.argsort(coords[:, 0], kind="stable")])


class Program(nn.Module):
    """`function(x, *layers)` as a module of plain arrays, or on the sites of a fixed tensor."""

    fixed = None

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, feats, coords=None):
        x = self.fixed.replace(feats) if coords is None else SparseTensor(feats, coords)
        out = self.function(x, *self.layers)
        return out.features if hasattr(out, "features") else getattr(out, "feats", out)


def of(*layers):
    return Program(lambda x, net: net(x), nn.Sequential(*layers))


def adapted(*layers):
    def run(x, net):
        return net(spconv.SparseConvTensor(x.feats, x.coords, [4] * 3, 2))

    return Program(run, spconv.SparseSequential(*layers))


def conv(*args, **kwargs):
    return s.SparseConv3d(WIDTH, WIDTH, *args, **kwargs)


def trellis_conv(**kwargs):
    return _trellis_convolution._SpconvWeights(3, WIDTH, WIDTH, 3, **kwargs)


def flex_gemm(x, layer):
    return sparse_submanifold_conv3d(x.feats, x.coords, (2, WIDTH), layer.weight)[0]


TRACEABLE = {
    "submanifold": lambda: Program(lambda x, a, b: b(a(x)) + x, conv(3), conv(2, groups=2)),
    "inverse at stride 1": lambda: of(s.SparseInverseConv3d(WIDTH, 2, 3)),
    "row-wise": lambda: of(s.SparseLinear(WIDTH, 4), s.SparseGELU(), s.SparseLayerNorm(4)),
    "batch norm": lambda: of(s.SparseBatchNorm(WIDTH).eval()),
    "coords": lambda: Program(lambda x: x.feats[:, :4] + x.coords),
    "spconv 1x1": lambda: adapted(spconv.SubMConv3d(WIDTH, 2, 1), nn.ReLU()),
    "trellis submanifold": lambda: of(trellis_conv(subm=True)),
    "flex_gemm": lambda: Program(flex_gemm, conv(3)),
}
UNTRACEABLE = {
    "strided": lambda: of(conv(2, 2), s.SparseInverseConv3d(WIDTH, 2, 2, 2)),
    "transposed": lambda: of(s.SparseConvTranspose3d(WIDTH, 2, 2, 2)),
    "minkowski": lambda: of(conv(2, site_rule="minkowski")),
    "onto": lambda: Program(lambda x, layer: layer(x, onto=x), conv(3)),
    "max pool": lambda: of(s.SparseMaxPool3d(2)),
    "global pool": lambda: of(s.SparseGlobalAvgPool()),
    "downsample": lambda: of(s.SparseDownsample(2), s.SparseUpsample(2)),
    "fold": lambda: of(s.SparseSpatial2Channel(2)),
    "group norm": lambda: of(s.SparseGroupNorm(2, WIDTH)),
    "attention": lambda: of(s.SparseMultiHeadAttention(WIDTH, 2)),
    "windows": lambda: of(
        s.SparseMultiHeadAttention(
            WIDTH, 2, attn_mode="windowed", window_size=2, shift_window=(0, 0, 0)
        )
    ),
    "rotary": lambda: Program(
        lambda x, rope: rope(x.reshape(1, WIDTH)), s.SparseRotaryPositionEmbedder(WIDTH)
    ),
    "prune": lambda: Program(lambda x: s.sparse_prune(x, x.feats[:, 0] > 0)),
    "union": lambda: Program(lambda x: s.sparse_add(x, x)),
    "sort": lambda: Program(s.sparse_sort),
    "lookup": lambda: Program(lambda x: s.sparse_lookup(x, x.coords)),
    "voxelize": lambda: Program(lambda x: s.voxelize(x.feats[:, :3], x.feats, 1.0)[0]),
    "devoxelize": lambda: Program(lambda x: s.devoxelize(x[0], x.feats[:, :3], 1.0)),
    "merge": lambda: Program(lambda x: s.merge_duplicates(x.feats, x.coords)[0]),
    "dense": lambda: Program(lambda x: x.to_dense()),
    "per sample": lambda: Program(lambda x: x * x.mean(1, keepdim=True)),
    "lengths": lambda: Program(lambda x: x.seqlen),
    "join": lambda: Program(lambda x: s.sparse_cat([x, x])),
    "spconv submanifold": lambda: adapted(spconv.SubMConv3d(WIDTH, 2, 3)),
    "spconv pool": lambda: adapted(spconv.SparseMaxPool3d(2)),
    "spconv global pool": lambda: adapted(spconv.SparseGlobalMaxPool()),
    "spconv dense": lambda: adapted(spconv.ToDense()),
    "spconv voxels": lambda: Program(
        lambda x: PointToVoxel([1] * 3, [0] * 3 + [2] * 3, WIDTH, 9, 2)(x.feats)[0]
    ),
    "trellis strided": lambda: of(trellis_conv(stride=2, padding=1)),
    "trellis subdivide": lambda: of(_trellis.SparseSubdivide()),
}


# Recorded by the tracers that allow a row count which the data decides.
CHANGING_SITES = {
    *("strided", "transposed", "minkowski", "onto"),
    *("max pool", "global pool", "group norm", "prune"),
}
WITH_UNKNOWN_SIZES = {"export", "make_fx on fakes"} if TRACES_SITES else set()


def faked(program, inputs):
    """Has no graph to replay, so it checks the shape and returns the program."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        out = program(*map(mode.from_tensor, inputs))
    assert isinstance(out, FakeTensor) and out.shape == program(*inputs).shape
    return program


def functionalised(program, inputs):
    torch.func.functionalize(program)(*inputs)
    return torch.func.functionalize(program)


def fx(**options):
    # Through a function: `make_fx` counts the arguments, defaults included.
    return lambda program, inputs: make_fx(lambda *each: program(*each), **options)(*inputs)


TRACERS = {
    "make_fx": fx(),
    "make_fx before dispatch": fx(pre_dispatch=True),
    "make_fx on fakes": fx(tracing_mode="fake", _allow_non_fake_inputs=True),
    "jit.trace": lambda program, inputs: torch.jit.trace(program, inputs),
    "export": lambda program, inputs: torch.export.export(program, inputs, strict=False).module(),
    "fake mode": faked,
    "functionalize": functionalised,
}
each_tracer = pytest.mark.parametrize(
    "tracer",
    [
        name if name == "jit.trace" else pytest.param(name, marks=pytest.mark.slow)
        for name in TRACERS
    ],
)


def on_fixed_sites(program, warm):
    feats, coords = arrays(0)
    program.fixed = SparseTensor(feats, coords)
    if warm:
        program(feats)
    return (feats,)


@each_tracer
@pytest.mark.parametrize("name", TRACEABLE)
def test_a_graph_follows_other_features_and_coords(name, tracer):
    check_follows(TRACEABLE[name](), tracer)


def check_follows(program, tracer):
    assert_close(TRACERS[tracer](program, arrays(0))(*arrays(1)), program(*arrays(1)))
    graph = TRACERS[tracer](program, on_fixed_sites(program, warm=True))
    assert_close(graph(arrays(1)[0]), program(arrays(1)[0], arrays(0)[1]))


@each_tracer
@pytest.mark.parametrize("name", UNTRACEABLE)
def test_other_layers_are_followed_or_refused_and_work_afterwards(name, tracer):
    program = UNTRACEABLE[name]()
    if name in CHANGING_SITES and tracer in WITH_UNKNOWN_SIZES:
        return check_follows(program, tracer)
    expected = program(*arrays(0))
    for start in ("arrays", "cold", "warm"):
        inputs = arrays(0) if start == "arrays" else on_fixed_sites(program, start == "warm")
        with pytest.raises(RuntimeError, match=REFUSAL):
            TRACERS[tracer](program, inputs)
        out = program(*inputs)
        assert type(out) is torch.Tensor and torch.equal(out, expected)


@pytest.mark.slow
def test_exporting_a_sparse_input_leaves_its_caches_real():
    layer, x = UNTRACEABLE["windows"]().layers[0], SparseTensor(*arrays(0))
    with pytest.raises(RuntimeError, match=REFUSAL):
        torch.export.export(layer, (x,), strict=False)
    assert type(layer(x).feats) is torch.Tensor
    cached = [value for each in gc.get_objects() if type(each) is Cache for value in each.values()]
    assert cached and not any(isinstance(value, FakeTensor) for value in cached)


@pytest.mark.slow
@pytest.mark.parametrize("tracer", ["make_fx", "export"])
def test_a_graph_of_sparse_tensors_never_keeps_old_coords(tracer):
    layer, x, y = conv(3), SparseTensor(*arrays(0)), SparseTensor(*arrays(1))
    graph = TRACERS[tracer](layer, (x,))
    assert_close(graph(x.replace(y.feats)).feats, layer(x.replace(y.feats)).feats)
    with pytest.raises(ValueError, match="only the sites|exported input tree spec"):
        graph(y)

    class Building(nn.Module):
        def forward(self, x, coords):
            return SparseTensor(2 * x.feats, coords)

    with pytest.raises(RuntimeError, match="Return its feats and coords"):
        TRACERS[tracer](Building(), (x, arrays(2)[1]))(x, y.coords)


@pytest.mark.slow
@pytest.mark.parametrize("tracer", ["make_fx", "export"])
@pytest.mark.parametrize("source", ["int32", "int64", "a layer"])
def test_an_edit_after_tracing_is_followed_or_refused(tracer, source):
    layer, (feats, coords) = conv(3), arrays(0)
    x = SparseTensor(feats, coords.long() if source == "int64" else coords.int())
    x = s.sparse_prune(x, feats[:, 0] < 99) if source == "a layer" else x
    graph = TRACERS[tracer](layer, (x,))
    x.coords[:] = x.coords.clone()
    assert_close(graph(x).feats, layer(x).feats)
    x.coords[:] = arrays(1)[1]
    if source == "int32":  # The graph holds this very array.
        assert_close(graph(x).feats, layer(x).feats)
    else:
        with pytest.raises(ValueError, match="only the sites|exported input tree spec"):
            graph(x)


@pytest.mark.slow
def test_a_traced_training_step_has_the_right_gradients():
    program = TRACEABLE["submanifold"]()

    def step(feats, coords):
        return torch.autograd.grad(program(feats, coords).square().sum(), [*program.parameters()])

    assert_close(make_fx(step)(*arrays(0))(*arrays(1)), step(*arrays(1)))


@pytest.mark.slow
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", ["submanifold", "max pool", "downsample", "spconv pool"])
def test_the_backward_pass_of_an_eager_call_is_refused(name, create_graph):
    feats, coords = arrays(0)
    out = (TRACEABLE | UNTRACEABLE)[name]()(feats.requires_grad_(), coords)
    grad = torch.ones_like(out, requires_grad=create_graph)
    with pytest.raises(RuntimeError, match=REFUSAL):
        make_fx(lambda g: torch.autograd.grad(out, feats, g, create_graph=create_graph))(grad)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "message"),
    # PyTorch 2.8 prints the placeholder for the operator's name.
    [("submanifold", "sparse3d::|namespace {op_name}"), ("max pool", REFUSAL)],
)
def test_the_older_onnx_exporter_raises(name, message, tmp_path):
    program = (TRACEABLE | UNTRACEABLE)[name]()
    with pytest.raises(RuntimeError, match=message):
        torch.onnx.export(program, arrays(0), tmp_path / "model.onnx", dynamo=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["submanifold", "max pool"])
@pytest.mark.parametrize("fakes", [[0], [1], [0, 1]])
def test_fake_tensors_outside_their_mode_reach_no_kernel(name, fakes):
    mode, program = FakeTensorMode(allow_non_fake_inputs=True), (TRACEABLE | UNTRACEABLE)[name]()
    inputs = [mode.from_tensor(each) if n in fakes else each for n, each in enumerate(arrays(0))]
    with pytest.raises(RuntimeError, match=REFUSAL):
        program(*inputs)


@pytest.mark.slow
def test_fake_gpu_tensors_outside_their_mode_reach_no_planner_or_kernel():
    with FakeTensorMode():
        feats, weight = (torch.empty(s, device="cuda") for s in [(3, 1), (1, 1, 27, 1)])
        coords = torch.empty(3, 4, dtype=torch.int32, device="cuda")
    for call in (
        lambda: s.SparseMaxPool3d(2)(SparseTensor(feats, coords)),
        lambda: s.SparseGlobalAvgPool()(s.VarLenTensor(feats)),
        lambda: s.merge_duplicates(feats, coords),
        lambda: multiply_untracked(torch.ones(3, 1), weight, None, None, None),
    ):
        with pytest.raises(RuntimeError, match=REFUSAL):
            call()


def test_a_tensor_whose_memory_was_freed_is_refused():
    feats, coords = arrays(0)
    coords = coords.clone()
    coords.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="no memory of its own"):
        conv(3)(SparseTensor(feats, coords))


@pytest.mark.parametrize(
    "mode", [lambda: FlopCounterMode(display=False), lambda: torch.device("cpu")]
)
def test_modes_that_only_watch_are_not_refused(mode):
    program = UNTRACEABLE["strided"]()
    with mode():
        out = program(*arrays(0))
    assert_close(out, program(*arrays(0)))
