"""Runs and padding, which keep narrow products' sums short, change nothing but rounding."""

import copy

import pytest
import torch

import sparse3d


def values_and_gradients(function, operands, parameters=()):
    leaves = [each.detach().requires_grad_() for each in operands]
    out = function(*leaves)
    return out, *torch.autograd.grad(out.square().sum(), [*leaves, *parameters])


def assert_agree(actuals, references):
    for actual, reference in zip(actuals, references, strict=True):
        assert actual.shape == reference.shape
        assert (actual - reference).abs().max() <= 1e-5 * reference.abs().max()


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(1536, 3), (1539, 3), (700, 2, 3)])
def test_a_narrow_linear_layer(shape, bias):
    torch.manual_seed(0)
    layer, feats = sparse3d.SparseLinear(3, 20, bias), torch.randn(shape)

    def results(layer, feats):
        return values_and_gradients(
            lambda feats: layer(sparse3d.VarLenTensor(feats)).feats, [feats], layer.parameters()
        )

    assert_agree(results(layer, feats), results(copy.deepcopy(layer).double(), feats.double()))


@pytest.mark.parametrize(
    ("queries", "keys", "depths"),
    [
        ([600], [1], (16, 16)),
        ([33], [600], (16, 16)),
        ([577], [577], (6, 6)),
        ([577, 570], [34, 33], (8, 20)),
    ],
)
def test_attention_with_few_rows_or_channels(queries, keys, depths):
    torch.manual_seed(0)
    layouts = [sparse3d.VarLenTensor.layout_from_seqlen(each) for each in (queries, keys, keys)]
    sizes = zip((queries, keys, keys), (depths[0], *depths), strict=True)
    q, k, v = (torch.randn(sum(lengths), 2, depth) for lengths, depth in sizes)

    def attend(*operands):
        tensors = map(sparse3d.VarLenTensor, operands, layouts)
        return sparse3d.sparse_scaled_dot_product_attention(*tensors).feats

    actuals = values_and_gradients(attend, [q, k, v])
    references = values_and_gradients(attend, [q.double(), k.double(), v.double()])
    # With a lone key, only the values have a gradient.
    kept = slice(None, None, 3 if keys == [1] else 1)
    assert_agree(actuals[kept], references[kept])
