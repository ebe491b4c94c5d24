"""Every layer that sums over rows, forward or backward, beside its formula.

The reference is a formula in float64. The plain implementation is that formula in the precision
under test, made of PyTorch's elementwise operations and `sum`. It has no matrix product, whose
order of addition would depend on the CPU's vendor: `sum_in_runs` stands for one.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from support.oracle import rounded

SIDE, C = 32, 4
N = 2 * SIDE**3
ROWS = (N, C)
GRID = np.int32(list(np.ndindex(2, SIDE, SIDE, SIDE)))  # Two samples, each a full cube.
CENTRES = np.full((N, 3), 0.5)


class Case(NamedTuple):
    layer: Callable  # From (fe, *arrays).
    formula: Callable  # From the same arrays, as PyTorch's.
    shapes: list
    has_kernels: bool = False  # Whether the backend matters.


def cloud(fe, feats):
    return fe.SparseTensor(feats, fe.array(GRID))


def run(fe, module, parameters, *inputs):
    """The features that a module gives with these arrays as its parameters."""
    if fe.name == "torch":
        out = torch.func.functional_call(module, parameters, inputs)
    else:
        out = module.load_weights(list(parameters.items()), strict=False)(*inputs)
    return getattr(out, "feats", out)


def affine(name, *settings, prefix=""):
    def layer(fe, x, weight, bias):
        parameters = {f"{prefix}weight": weight, f"{prefix}bias": bias}
        return run(fe, getattr(fe, name)(*settings), parameters, cloud(fe, x))

    return layer


def layer_norm(name):
    """Its input's gradient has no sum over rows, so the input is a constant."""
    feats = rounded(np.tile([0.3, 0.4, 0.9, 0.7], (N, 1)), "bfloat16")

    def layer(fe, weight, bias):
        return affine(name, C)(fe, fe.array(feats, fe.dtype_name(weight)), weight, bias)

    def formula(weight, bias):
        return standardised(torch.from_numpy(feats).to(weight.dtype), 1) * weight + bias

    return Case(layer, formula, [(C,), (C,)])


def weightless(name, *settings):
    return lambda fe, x: run(fe, getattr(fe, name)(*settings), {}, cloud(fe, x))


def standardised(x, axes):
    centred = x - x.mean(axes, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(axes, keepdim=True) + 1e-5)


def samples(x):
    return x.reshape(2, -1, *x.shape[1:])


def spread(values):
    return values[:, None].expand(2, N // 2, C).reshape(ROWS)


def deviation(x, axes):
    return (x - x.mean(axes, keepdim=True)).square().mean(axes).sqrt()


def sum_in_runs(rows):
    """Adds runs of rows one by one, and then their sums, as a BLAS does."""
    terms = rows.detach().to(torch.promote_types(rows.dtype, torch.float32)).numpy()
    runs = terms.reshape(-1, 512, *rows.shape[1:]).cumsum(1)[:, -1]
    return torch.from_numpy(runs.cumsum(0)[-1]).to(rows.dtype)


class InRuns(torch.autograd.Function):
    """A weight for each row. Its gradient is summed in runs."""

    @staticmethod
    def forward(ctx, weight):
        return weight.expand(N, *weight.shape)

    @staticmethod
    def backward(ctx, grad):
        return sum_in_runs(grad)


def linear(x, weight, bias):
    return (x[:, None] * InRuns.apply(weight.reshape(len(weight), -1))).sum(2) + bias


def depthwise(x, weight, bias):
    return x * InRuns.apply(weight.reshape(C)) + bias


def blocks(x):
    """(blocks, rows of a block, C) for blocks of side 16."""
    return x.reshape(2, 2, 16, 2, 16, 2, 16, C).permute(0, 1, 3, 5, 2, 4, 6, 7).reshape(16, -1, C)


def upsampled(fe, x):
    coarse = fe.SparseDownsample(16)(cloud(fe, fe.array(np.zeros((N, 1), np.float32))))
    return fe.SparseUpsample(16)(coarse.replace(x)).feats


def repeated_in_blocks(x):
    return x.reshape(2, 2, 1, 2, 1, 2, 1, C).expand(2, 2, 16, 2, 16, 2, 16, C).reshape(ROWS)


def sampled(mode):
    def layer(fe, x):
        return fe.devoxelize(fe.SparseTensor(x, fe.array(GRID[:1])), CENTRES, 1.0, mode=mode)

    return Case(layer, lambda x: x.expand(ROWS), [(1, C)], True)


def convolution(outputs, groups=1):
    def layer(fe, x, weight, bias):
        return fe.sparse_conv3d(cloud(fe, x), weight, bias, groups=groups).feats

    formula = linear if groups == 1 else depthwise
    return Case(layer, formula, [ROWS, (outputs, 1, 1, 1, C // groups), (outputs,)], True)


def attention(queries, keys):
    """In the values alone: near-equal ones leave the other gradients nothing but rounding."""
    q, k = (np.arange(count)[:, None, None] % 3 * np.full(C, 0.25) for count in (queries, keys))

    def layer(fe, v):
        operands = *(fe.array(each, fe.dtype_name(v)) for each in (q, k)), v
        return fe.sparse_scaled_dot_product_attention(*map(fe.VarLenTensor, operands)).feats

    def formula(v):
        scores = torch.from_numpy((q * k[:, 0]).sum(2) / C**0.5)
        weights = scores.softmax(1).to(v.dtype)[..., None]
        if queries == N:
            return (weights * InRuns.apply(v[:, 0])).sum(1)[:, None]
        terms = weights.transpose(0, 1) * v
        total = terms.sum(0)
        return (total + (sum_in_runs(terms) - total).detach())[:, None]

    return Case(layer, formula, [(keys, 1, C)])


def ragged(fe, x):
    """One long sample among short ones of many lengths."""
    return fe.VarLenTensor(x, fe.VarLenTensor.layout_from_seqlen(RAGGED))


RAGGED = [*range(1, 12), N - 66]
AFFINE = [ROWS, (C,), (C,)]
CASES = {
    "layer norm": layer_norm("SparseLayerNorm"),
    "layer norm 32": layer_norm("SparseLayerNorm32"),
    "group norm": Case(
        affine("SparseGroupNorm", 2, C),
        lambda x, w, b: standardised(x.reshape(2, -1, 2, 2), (1, 3)).reshape(ROWS) * w + b,
        AFFINE,
    ),
    "batch norm": Case(
        affine("SparseBatchNorm", C, 1e-5, 0.1, True, False, prefix="bn."),
        lambda x, w, b: standardised(x, 0) * w + b,
        AFFINE,
    ),
    "rms norm": Case(
        lambda fe, x, g: run(fe, fe.SparseMultiHeadRMSNorm(2, 2), {"gamma": g}, cloud(fe, x)),
        lambda x, g: x * torch.rsqrt(x.square().mean(2, keepdim=True)) * g,
        [(N, 2, 2), (2, 2)],
    ),
    "linear": Case(affine("SparseLinear", C, 3), linear, [ROWS, (3, C), (3,)]),
    "linear to one channel": Case(affine("SparseLinear", C, 1), linear, [ROWS, (1, C), (1,)]),
    "linear from one channel": Case(affine("SparseLinear", 1, C), linear, [(N, 1), (C, 1), (C,)]),
    "attention's projection": Case(
        lambda fe, x, w, b: run(
            fe, fe.SparseMultiHeadAttention(C, 1).to_out, {"weight": w, "bias": b}, x
        ),
        linear,
        [ROWS, (C, C), (C,)],
    ),
    "attention from many queries": attention(N, 3),
    "attention to many keys": attention(3, N),
    "convolution": convolution(3),
    "convolution to one channel": convolution(1),
    "depthwise convolution": convolution(C, C),
    "a factor for each sample": Case(
        lambda fe, x, v: (cloud(fe, x) * v).feats, lambda x, v: x * spread(v), [ROWS, (2, C)]
    ),
    "a factor for each ragged sample": Case(
        lambda fe, x, v: (ragged(fe, x) * v).feats,
        lambda x, v: torch.cat([a * b for a, b in zip(x.split(RAGGED), v, strict=True)]),
        [ROWS, (len(RAGGED), C)],
    ),
    "a factor for a lone sample": Case(
        lambda fe, x, v: (fe.VarLenTensor(x) * v).feats, torch.mul, [ROWS, (1, C)]
    ),
    "a term for each channel": Case(
        lambda fe, x, v: (cloud(fe, x) + v).feats, torch.add, [ROWS, (C,)]
    ),
    "one factor": Case(lambda fe, x, v: (cloud(fe, x) * v).feats, torch.mul, [ROWS, (1,)]),
    "mean of all": Case(lambda fe, x: cloud(fe, x).mean(), torch.mean, [ROWS]),
    "sum of columns": Case(lambda fe, x: cloud(fe, x).sum(0), lambda x: x.sum(0), [ROWS]),
    "std of columns": Case(lambda fe, x: cloud(fe, x).std(0), lambda x: deviation(x, 0), [ROWS]),
    "std of samples": Case(
        lambda fe, x: cloud(fe, x).std(1), lambda x: deviation(samples(x), (1, 2)), [ROWS]
    ),
    "mean of ragged samples": Case(
        lambda fe, x: ragged(fe, x).mean(1),
        lambda x: torch.stack([part.mean() for part in x.split(RAGGED)]),
        [ROWS],
    ),
    "global mean": Case(
        weightless("SparseGlobalAvgPool"), lambda x: samples(x).mean(1), [ROWS], True
    ),
    "global max": Case(
        weightless("SparseGlobalMaxPool"), lambda x: samples(x).amax(1), [ROWS], True
    ),
    "global sum": Case(
        weightless("SparseGlobalSumPool"), lambda x: samples(x).sum(1), [ROWS], True
    ),
    "downsample": Case(
        weightless("SparseDownsample", 16), lambda x: blocks(x).mean(1), [ROWS], True
    ),
    "upsample": Case(upsampled, repeated_in_blocks, [(16, C)], True),
    "nearest points": sampled("nearest"),
    "trilinear points": sampled("trilinear"),
    "voxelize": Case(
        lambda fe, x: fe.voxelize(CENTRES, x, 1.0)[0].feats, lambda x: x.mean(0)[None], [ROWS]
    ),
    "merge": Case(
        lambda fe, x: fe.merge_duplicates(x, fe.array(GRID * [1, 0, 0, 0]), "sum")[0],
        lambda x: samples(x).sum(1),
        [ROWS],
    ),
}
