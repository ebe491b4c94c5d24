"""SparseSequential and SparseUNet."""

import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import sparse3d
from support.oracle import line, random_sites
from support.row_oracle import awkward_sites


def nn_of(fe):
    return fe.xp.nn if fe.name == "torch" else fe.nn


def classifier(fe):
    nn = nn_of(fe)
    named = fe.SparseSequential({"wide": nn.Linear(4, 5), "pool": fe.SparseMaxPool3d(2)})
    ending = fe.SparseGlobalAvgPool(), nn.Linear(5, 2), nn.Identity()
    return fe.SparseSequential(
        fe.SparseConv3d(3, 4, 3), nn.Identity(), nn.LayerNorm(4), named, *ending
    )


def test_sequential_equals_its_layers_in_turn(fe):
    net, x = classifier(fe), fe.sparse(np.random.default_rng(0).random((90, 3)), awkward_sites())
    y = net[0](x)
    y = net[3][1](y.replace(net[3][0](net[2](y.feats))))
    expected = fe.list(net[-2](net[4](y)))
    assert len(net) == 7
    for each in (net, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert fe.list(each(x)) == expected
    assert fe.list(net[4:](net[:4](x))) == expected
    assert fe.SparseSequential()(x) is x


def test_sequential_tells_sparse_modules_from_ordinary_ones(fe):
    def module(base, function, child=None):
        instance = type(
            "Own", (base,), {"forward" if fe.name == "torch" else "__call__": function}
        )()
        instance.child = child
        return instance

    plain, seen = nn_of(fe).Module, []

    def note(self, x):
        seen.append(hasattr(x, "coords"))
        return x

    layers = (
        module(plain, note),
        module(plain, note, fe.SparseReLU()),
        module(fe.SparseModule, note),
    )
    fe.SparseSequential(*layers)(fe.sparse([1], line(0)))
    assert seen == [False, True, True]
    with pytest.raises(TypeError, match="Layer 0 must be a module"):
        fe.SparseSequential(abs)


@pytest.mark.parametrize("build", [classifier, lambda fe: fe.SparseUNet(3, 2, (4, 6, 5), 2)])
def test_networks_agree_across_frameworks(both, build):
    (pt, ml), rng = both, np.random.default_rng(0)
    pt.xp.manual_seed(0)
    nets = [build(fe) for fe in both]
    ml.load(nets[1], pt.state(nets[0]))
    feats, coords, results = rng.standard_normal((200, 3)), awkward_sites(200), []
    for fe, net in zip(both, nets, strict=True):
        x = fe.sparse(feats, coords, (4,))

        def loss(fe=fe, net=net, x=x):
            y = net(x)
            return fe.xp.sin(getattr(y, "feats", y)).mean()

        grads = {f"grad {key}": grad for key, grad in fe.parameter_grads(net, loss).items()}
        net.eval()
        results.append(grads | fe.state(net) | {"output": np.array(fe.list(net(x)))})
    assert results[0].keys() == results[1].keys()
    for key, expected in results[0].items():
        assert_allclose(
            results[1][key], expected, rtol=1e-4, atol=1e-5, equal_nan=False, err_msg=key
        )


def test_unet_equals_a_masked_dense_network(fe):
    rng, net = np.random.default_rng(0), fe.SparseUNet(3, 2, (4, 6))
    state = {
        k: rng.uniform(0.5, 1, v.shape) if ".bn." in k else v for k, v in fe.state(net).items()
    }
    fe.load(net, state).eval()
    state = {key: torch.from_numpy(value) for key, value in fe.state(net).items()}
    coords = random_sites(rng, 100, (7, 6, 5))
    x = fe.sparse(rng.standard_normal((100, 3)), coords, spatial_shape=(7, 6, 5))
    dense = functional.pad(torch.from_numpy(fe.numpy(x.to_dense())), (0, 1, 0, 0, 0, 1))
    fine = (dense != 0).any(1, keepdim=True).double()
    coarse = functional.max_pool3d(fine, 2)

    def unit(path, x, mask, conv=functional.conv3d, **options):
        y = conv(x, state[f"{path}.conv.weight"].permute(0, 4, 1, 2, 3), **options)
        names = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(y, *(state[f"{path}.norm.bn.{n}"] for n in names)) * mask

    def block(path, x, mask):
        y = unit(f"{path}.first", x, mask, padding=1).relu()
        y = unit(f"{path}.second", y, mask, padding=1)
        return (y + (x if x.shape == y.shape else unit(f"{path}.shortcut", x, mask))).relu()

    skip = block("encoders.0.0", unit("stem", dense, fine, padding=1).relu(), fine)
    y = block("encoders.1.0", unit("downs.0", skip, coarse, stride=2).relu(), coarse)
    y = unit("ups.0", y, fine, functional.conv_transpose3d, stride=2).relu()
    y = block("decoders.0.0", torch.cat([skip, y], 1), fine).movedim(1, -1)[tuple(coords.T)]
    expected = y @ state["head.weight"].reshape(2, 4).T + state["head.bias"]
    assert_allclose(fe.numpy(net(x).feats), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "widths", "dtype"),
    [
        (0, (4, 4), "float32"),
        (1, (4, 4), "float32"),
        (50, (4,), "float32"),
        (50, (4, 4), "bfloat16"),
    ],
)
def test_unet_keeps_the_sites(fe, rows, widths, dtype):
    net, kind = fe.SparseUNet(1, 2, widths, stem_kernel_size=5), getattr(fe.xp, dtype)
    if fe.name == "torch":
        net.to(kind)
    else:
        net.set_dtype(kind)
    x = fe.sparse(np.arange(rows), awkward_sites(rows), (4,), dtype=dtype)
    y = net(x)
    assert_array_equal(fe.numpy(y.coords), fe.numpy(x.coords))
    assert (tuple(y.shape), y.dtype, y._scale) == ((4, 2), kind, (1, 1, 1))
    grads = fe.parameter_grads(net, lambda: net(x).feats.sum())
    assert all(np.isfinite(grad).all() for grad in grads.values())


@pytest.mark.parametrize(
    "options", [{"widths": ()}, {"widths": 8}, {"widths": (8, 0)}, {"blocks": 0}]
)
def test_unet_checks_its_arguments(fe, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fe.SparseUNet(1, 1, **options)


class EveryPlan(sparse3d.SparseModule):
    def __init__(self):
        super().__init__()
        self.down, self.up = sparse3d.SparseDownsample(2), sparse3d.SparseUpsample(2)
        self.to_channel, self.to_space = (
            sparse3d.SparseSpatial2Channel(),
            sparse3d.SparseChannel2Spatial(),
        )

    def forward(self, x):
        x = x + self.up(self.down(x)) + self.to_space(self.to_channel(x))
        x = sparse3d.sparse_add(
            x, sparse3d.sparse_prune(sparse3d.sparse_sort(x), x.feats[:, 0] > 1)
        )
        return x + sparse3d.devoxelize(x, x.coords[:, 1:] * 0.9, 1.0, batch=x.coords[:, 0])


@pytest.mark.slow
def test_torch_compile_freezes_no_plan():
    pools = sparse3d.SparseMaxPool3d(3, 2), torch.nn.Tanh(), sparse3d.SparseGlobalAvgPool()
    net = sparse3d.SparseSequential(EveryPlan(), *pools)
    compiled = torch.compile(net, backend="eager")
    for seed in (0, 1):
        feats = torch.randn(60, 2, generator=torch.Generator().manual_seed(seed)).requires_grad_()
        coords, results = torch.from_numpy(awkward_sites(60, seed)), []
        for each in (compiled, net):
            out = each(sparse3d.SparseTensor(feats, coords))
            results.append([out, *torch.autograd.grad(out.sum(), feats)])
        torch.testing.assert_close(*results)


def test_joined_and_repeated_sequences_stay_sparse():
    x = sparse3d.SparseTensor(torch.tensor([[-4.0]]), torch.zeros(1, 4, dtype=torch.int32))
    halve = sparse3d.SparseSequential(torch.nn.LeakyReLU(0.5))
    assert [each(x).feats.item() for each in (halve + halve, halve * 2, 3 * halve)] == [
        -1,
        -1,
        -0.5,
    ]
