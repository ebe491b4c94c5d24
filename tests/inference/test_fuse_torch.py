"""What PyTorch lets a model do to features by hand, and the adapters' models."""

import copy
import functools
import importlib
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import sparse3d
from benchmarks import spconv_networks
from sparse3d.compat import _trellis, _trellis_convolution
from support.adapting import random_coords
from support.frontends import EPSILON, front_end
from support.fusing import WIDTH, assert_agree, cloud, network, randomised, work_of

fe = front_end("torch")
spconv = importlib.import_module("sparse3d.compat.spconv")
WHOLE = {"product": 1, "sum": 1, "relu": 1}


def by_hand(function):
    """A model that gives `function` its norm, a convolution's features, and its input's."""

    def forward(self, x, function=function):
        x = self.stem(x)
        return function(self.bn, self.conv(x).feats, x.feats)

    layers = {name: sparse3d.SparseConv3d(WIDTH, WIDTH, 3) for name in ("stem", "conv")}
    return network(fe, forward, bn=nn.BatchNorm1d(WIDTH), **layers).requires_grad_(False)


def usual(bn, y, x):
    return F.relu(bn(y) + x)


def in_place(bn, y, x):
    y = alias = bn(y)
    y += x
    nn.ReLU(inplace=True)(y)
    return alias


SPELLINGS = {
    "usual": usual,
    "in place": in_place,
    "methods": lambda bn, y, x: bn(y).add_(x).relu_(),
    "functions": lambda bn, y, x: torch.relu(torch.add(x, F.dropout(bn(y), 0.5, False))),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_spelling_is_fused(name, mode):
    model = by_hand(SPELLINGS[name])
    with mode():
        fused, x = sparse3d.fuse(model, cloud(fe)), cloud(fe, 1)
        out = fused(x)
        assert_agree(fe, out, model(x))
        assert vars(out) == {}
        assert work_of(fe, fused, x) == WHOLE | {"product": 2}


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, feats):
        return feats.mul_(2).numpy().sum() + feats


def edits_through(alias):
    def function(bn, y, x):
        y = bn(y) + x
        alias(x)[:] = 7
        return y.relu(), x

    return function


SURPRISES = {
    "the plain result too": lambda bn, y, x: (usual(bn, y, x), y),
    "two norms": lambda bn, y, x: (bn(bn(y)), bn(y).relu()),
    "sum before norm": lambda bn, y, x: bn(y + x),
    "sum after activation": lambda bn, y, x: bn(y).relu() + x,
    "two sums": lambda bn, y, x: (y + x + x).relu(),
    "itself": lambda bn, y, x: y.add_(y),
    "into the residual": lambda bn, y, x: (x.add_(bn(y)), x),
    "alpha": lambda bn, y, x: torch.add(bn(y), x, alpha=2),
    "out": lambda bn, y, x: torch.add(x, x, out=y),
    "numbers": lambda bn, y, x: sum([bn(y), x, 1]),
    "wider residual": lambda bn, y, x: (bn(y) + x.double()).relu(),
    "strided residual": lambda bn, y, x: (bn(y) + x[:1].expand(len(x), -1)).relu(),
    "leaky": lambda bn, y, x: F.leaky_relu(bn(y), 3, inplace=True),
    "silu": lambda bn, y, x: (F.silu(bn(y), inplace=True), F.silu(x)),
    "view": edits_through(lambda x: x.view(-1)),
    "numpy": edits_through(torch.Tensor.numpy),
    "data": edits_through(lambda x: x.data),
    "joins": lambda bn, y, x: (torch.cat([y, x], 1), torch.cat([bn(y), x])),
    "custom function": lambda bn, y, x: (Doubling.apply(y), y, bn(y)),
    "constructors": lambda bn, y, x: (torch.as_tensor(y, dtype=torch.float64), nn.Parameter(y) * 1),
    "copies": lambda bn, y, x: (copy.deepcopy(bn(y)), pickle.loads(pickle.dumps(y))),
    "branch on values": lambda bn, y, x: bn(y) if y.sum() > 0 else y.relu(),
}


@pytest.mark.parametrize("name", SURPRISES)
def test_whatever_else_the_model_does(name):
    model, x = by_hand(SURPRISES[name]), cloud(fe, 1)
    for example in (usual, SURPRISES[name]):
        assert_agree(fe, sparse3d.fuse(model, cloud(fe), example)(x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "translate",
    [
        torch.jit.script,
        pytest.param(functools.partial(torch.compile, backend="eager"), marks=pytest.mark.slow),
    ],
)
def test_translated_code_that_edits_an_operand(translate):
    @translate
    def edit_and_read(y, x):
        x.mul_(2)
        return y * 3

    def function(bn, y, x):
        return edit_and_read(bn(y), x), x

    model, x = by_hand(function), cloud(fe, 1)
    for example in (usual, function):
        assert_agree(fe, sparse3d.fuse(model, cloud(fe), example)(x), model(x))


def test_a_result_that_only_an_extension_reads_has_memory():
    def address(bn, y, x):
        y = bn(y)
        with torch._C.DisableTorchFunctionSubclass():
            assert y.data_ptr()
        return x

    fused = sparse3d.fuse(by_hand(address), cloud(fe))
    assert work_of(fe, fused, cloud(fe)) == {"product": 2}


def test_hooks_and_overridden_layers_see_the_values_of_the_model():
    class Shifted(nn.BatchNorm1d):
        def forward(self, input):
            return super().forward(input + 1)

    model, x, seen = by_hand(usual), cloud(fe), []
    plain = sparse3d.fuse(model, x)
    for each in (model, plain):
        each.conv.register_forward_hook(lambda _, args, out: seen.append(out.feats))
        each.bn.register_forward_hook(lambda _, args, out: out * 2)
        assert_agree(fe, each(x), model(x))
    assert_agree(fe, seen[2], seen[0])
    model.bn.__class__ = Shifted
    assert_agree(fe, sparse3d.fuse(model, x)(x), model(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm])
def test_parametrized_weights(wrap):
    model, x = by_hand(usual).requires_grad_(), cloud(fe)
    wrap(model.conv)
    learnt = x.replace(x.feats.clone().requires_grad_() * 1)  # As a layer before would give it.
    assert_agree(fe, sparse3d.fuse(model, learnt)(x), model(x))


def test_weights_edited_while_a_convolution_waits():
    def forward(self, x, edits):
        y = self.conv(x)
        if edits:
            self.conv.weight.zero_()
        return y.feats.relu()

    fused = sparse3d.fuse(network(fe, forward, conv=sparse3d.SparseConv3d(3, 3, 1)), cloud(fe), 0)
    with pytest.raises(RuntimeError, match="edited in place"):
        fused(cloud(fe), 1)


def test_autocast():
    model, x = by_hand(usual), cloud(fe)
    fused = sparse3d.fuse(model, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_agree(fe, fused(x), model(x), 4 * EPSILON["bfloat16"])
        assert work_of(fe, fused, x) == WHOLE | {"product": 2}
    assert_agree(fe, fused(x), model(x))


def test_a_move_leaves_no_weights_behind():
    fused = sparse3d.fuse(by_hand(usual), cloud(fe))
    fused(cloud(fe))
    assert fused.conv._convolve._latest is not None
    assert fused.to("meta").conv._convolve._latest is None
    assert fused(cloud(fe).to("meta")).shape == (30, WIDTH)


@pytest.mark.slow
def test_a_compiler_gets_the_plain_layers():
    model, x = by_hand(usual), cloud(fe)
    compiled = torch.compile(sparse3d.fuse(model, x), backend="eager", fullgraph=True)
    assert_agree(fe, compiled(x), model(x))


def scene(seed, rows=80, repeats=0):
    indices = torch.from_numpy(random_coords(seed, rows, (8, 8, 8)))
    indices = torch.cat([indices, indices[:repeats]])
    features = torch.randn(len(indices), 4, generator=torch.Generator().manual_seed(seed))
    return spconv.SparseConvTensor(features, indices, [8, 8, 8], 2)


@pytest.mark.filterwarnings("ignore:indices has duplicate")
@pytest.mark.parametrize(
    ("kind", "work"),
    [
        (spconv_networks.UNet, {"product": 10, "relu": 9, "sum": 3, "join": 2}),
        (spconv_networks.Detector, {"product": 7, "relu": 7}),
    ],
)
def test_networks_in_the_style_of_spconv(kind, work, backend):
    model = randomised(fe, kind(spconv, widths=(4, 8)))
    fused = sparse3d.fuse(model, scene(0))
    for x in (scene(1, 200), scene(2, repeats=9), scene(3, 0)):
        assert_agree(fe, fused(x), model(x))
    assert work_of(fe, fused, scene(4)) == work


def test_a_spconv_model_that_edits_its_dict():
    def forward(self, batch):
        x = self.conv(batch.pop("input"))
        batch["raw"] = y = self.projection(x)
        y += x
        batch["out"] = self.up(y.replace_feature(self.bn(y.features)))
        return batch

    layers = {"conv": spconv.SubMConv3d(4, 4, 3), "projection": spconv.SubMConv3d(4, 4, 1)}
    layers["up"] = spconv.SparseSequential(spconv.SparseConvTranspose3d(4, 2, 2, 2), nn.ReLU())
    model = network(fe, forward, bn=nn.BatchNorm1d(4), **layers)
    fused, batch = sparse3d.fuse(model, {"input": scene(0)}), {"input": scene(1)}
    assert fused(batch) is batch
    assert_agree(fe, batch, model({"input": scene(1)}))


@pytest.mark.parametrize("layout", ["flex_gemm", "spconv", "torchsparse"])
def test_the_layers_of_trellis(layout, monkeypatch):
    monkeypatch.setattr(_trellis_convolution, "CHOSEN", layout, raising=False)
    setting = _trellis_convolution.__name__, "CHOSEN"
    monkeypatch.setattr(_trellis_convolution.ByBackend, "_setting", setting, raising=False)

    class Conv(_trellis_convolution.ByBackend, sparse3d.SparseConv3d):
        pass

    def forward(self, x):
        h = self.second(self.silu(self.first(x))) + self.skip(x)
        return self.silu(self.last(h))

    layers = {"first": Conv(WIDTH, 4, 3), "second": Conv(4, 4, 3), "skip": Conv(WIDTH, 4, 1)}
    layers["last"] = Conv(4, 4, 3, 1 if layout == "torchsparse" else 2)
    model = network(fe, forward, silu=sparse3d.SparseSiLU(), **layers)
    x, other = (_trellis.SparseTensor(c.feats, c.coords) for c in (cloud(fe), cloud(fe, 1)))
    fused = sparse3d.fuse(model, x)
    assert_agree(fe, fused(other), model(other))
    work = work_of(fe, fused, other)
    assert (work["silu"], work["sum"]) == (2, 1)


def test_statistics_that_a_norm_gathers_later_are_folded():
    model, x = (
        fe.SparseSequential(fe.SparseConv3d(3, 4, 3), fe.SparseBatchNorm(4)).eval(),
        cloud(fe),
    )
    fused = fe.fuse(model, x)
    shifted = fused(x) * 3 + 2
    for each in (model, fused):
        each[1].train()(shifted)
        each[1].eval()
    assert_agree(fe, fused(x), model(x))
