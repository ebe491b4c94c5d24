"""Long sums that the table in `sum_cases` cannot state: autocast, map coordinates, adapters."""

import functools

import numpy as np
import pytest
import torch

from sparse3d_shared import merge_duplicates
from support.frontends import front_end
from support.sum_cases import CENTRES, GRID, C, N, run


@pytest.mark.parametrize("name", ["SparseLayerNorm", "SparseLayerNorm32"])
def test_a_layer_norm_under_autocast_counts_every_row(name):
    fe = front_end("torch")
    conv, norm = fe.SparseConv3d(C, C, 1), getattr(fe, name)(C)
    with torch.autocast("cpu", torch.bfloat16):
        out = norm(conv(fe.sparse(np.ones((4096, C)), GRID[:4096]))).feats
    out.sum().backward()
    assert out.dtype == torch.bfloat16
    assert norm.bias.grad.tolist() == [4096] * C


def test_batch_norm_tracks_the_statistics_of_map_coordinates(fe):
    feats = 770500 + np.arange(N)[:, None] % 5 * [10.0, 20.0]
    norm = fe.SparseBatchNorm(2, momentum=None)
    out = fe.numpy(norm(fe.VarLenTensor(fe.array(feats, "float32"))).feats)
    state = fe.state(norm)
    np.testing.assert_allclose(state["bn.running_mean"], feats.mean(0), rtol=1e-6)
    np.testing.assert_allclose(state["bn.running_var"], feats.var(0), rtol=1e-3)
    np.testing.assert_allclose(out.std(0), 1, rtol=1e-3)
    assert state["bn.num_batches_tracked"] == 1


def test_a_blocks_norms_under_autocast_count_every_row():
    from sparse3d.transformer import SparseTransformerBlock

    torch.manual_seed(0)
    block = SparseTransformerBlock(C, 1, attn_mode="windowed", window_size=2, ln_affine=True)
    fe, feats = front_end("torch"), np.tile([1, 2, 4, 8], (4096, 1))

    def gradient(rows):
        x = fe.sparse(feats[:rows], GRID[:rows], dtype="bfloat16")
        with torch.autocast("cpu", torch.bfloat16):
            out = block(x).feats
        return torch.autograd.grad(out.sum(), block.norm2.bias)[0]

    torch.testing.assert_close(gradient(4096), 4096 * gradient(1), rtol=0.02, atol=0)


@pytest.fixture(params=["as it is", "as on a GPU"])
def any_precision(request, fe, monkeypatch):
    if request.param == "as on a GPU":
        framework = fe.sparse([1], [[0, 0, 0, 0]])._framework
        monkeypatch.setattr(framework, "has_float64", lambda like: False)


def test_a_mean_keeps_infinities_and_its_gradient(fe, any_precision):
    points, feats = CENTRES[[0, 0, 0]], fe.array([[np.inf, 1], [1, 2], [1, 6]], "float32")
    out, (grad,) = fe.vjp(lambda each: fe.voxelize(points, each, 100.0)[0].feats, [feats])
    assert fe.list(out) == [np.inf, 3]
    assert fe.list(grad) == pytest.approx([1 / 3] * 6)


def test_large_integers_keep_their_deviation(fe, any_precision):
    x = fe.VarLenTensor(fe.array([[2**30 - 1], [2**30 + 1]], "int32"))
    assert fe.list(x.std(0)) == fe.list(x.std(1)) == [1]


def test_the_mean_of_equal_map_coordinates_is_that_coordinate(fe, any_precision):
    feats = np.full((1000, 2), 6277550.5, np.float32)
    assert fe.list(fe.voxelize(CENTRES[:1000], fe.array(feats), 1.0)[0]) == [6277550.5] * 2


@pytest.mark.parametrize("reduce", ["mean", "sum"])
def test_numpy_merges_in_blocks(reduce):
    feats = np.full((N, 2), 0.37, np.float32)
    merged, _ = merge_duplicates(feats, np.zeros((N, 4), np.int32), reduce)
    np.testing.assert_allclose(merged[0], getattr(feats.astype(float), reduce)(0), rtol=1e-6)


@pytest.mark.parametrize("name", ["SparseLinear", "SparseLayerNorm", "SparseGroupNorm"])
def test_mlx_transforms_pass_through_the_rules_for_sums(name):
    fe, rng = front_end("mlx"), np.random.default_rng(0)
    mx, settings = fe.xp, (C,) if name == "SparseLayerNorm" else (C, C)
    x, bias = (fe.array(rng.standard_normal(shape)) for shape in [(70, C), (C,)])
    weight, step = fe.array(rng.standard_normal((2, *getattr(fe, name)(*settings).weight.shape)))

    def loss(weight):
        parameters = {"weight": weight, "bias": bias}
        out = run(fe, getattr(fe, name)(*settings), parameters, fe.VarLenTensor(x))
        return (out * out * out).sum()

    def slope(weight):
        return (mx.grad(loss)(weight) * step).sum()

    def difference(function):
        return ((function(weight + 1e-5 * step) - function(weight - 1e-5 * step)) / 2e-5).item()

    assert mx.jvp(loss, [weight], [step])[1][0].item() == pytest.approx(difference(loss))
    assert (mx.grad(slope)(weight) * step).sum().item() == pytest.approx(difference(slope))
    slopes = mx.vmap(slope)(mx.stack([weight, step]))
    assert fe.list(slopes) == pytest.approx([slope(weight).item(), slope(step).item()])


def test_long_attention_agrees_between_the_frameworks(both):
    rng, lengths, results = np.random.default_rng(0), [200, 0, 210, 5], []
    feats, cotangent = rng.standard_normal((415, 3, 2, 3)), rng.standard_normal((415, 2, 3))

    def attend(fe, feats):
        qkv = fe.VarLenTensor(feats, fe.VarLenTensor.layout_from_seqlen(lengths))
        return fe.sparse_scaled_dot_product_attention(qkv).feats

    for fe in both:
        arrays = [fe.array(feats, "float32")], fe.array(cotangent, "float32")
        out, (grad,) = fe.vjp(functools.partial(attend, fe), *arrays)
        results.append(fe.list(out) + fe.list(grad))
    np.testing.assert_allclose(*results, rtol=0, atol=1e-5)


def test_attention_under_autocast_counts_every_query():
    fe = front_end("torch")
    q, k, v = torch.zeros(1, N, 1, C), torch.zeros(1, 1, 1, C), torch.ones(1, 1, 1, C)
    with torch.autocast("cpu", torch.bfloat16):
        out = fe.sparse_scaled_dot_product_attention(q, k, v.requires_grad_())
    out.backward(torch.full_like(out, 1 + 2**-4))
    assert out.dtype == torch.bfloat16
    assert fe.list(v.grad) == [N * (1 + 2**-4)] * C


def test_equal_map_coordinates_have_no_deviation(fe, any_precision):
    x = fe.sparse(np.full(1000, 6277550.5), GRID[:1000])
    assert fe.list(x.std(0)) == fe.list(x.std(1)) == [0]


def test_a_sample_chosen_many_times_gets_every_gradient(fe):
    one = fe.array([[1.0]], "bfloat16")
    _, (grad,) = fe.vjp(lambda feats: fe.VarLenTensor(feats)[[0] * 4096].feats, [one])
    assert fe.list(grad) == [4096]


def test_the_adapters_helpers_count_every_row():
    from sparse3d.compat._spconv.voxels import gather_features_by_pc_voxel_id
    from sparse3d.compat._trellis import sparse_batch_broadcast

    x = front_end("torch").sparse(np.ones(4096), GRID[:4096], dtype="bfloat16")
    one = torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True)
    ids = torch.zeros(4096, dtype=torch.int64)
    for rows in (sparse_batch_broadcast(x, one), gather_features_by_pc_voxel_id(one, ids)):
        assert torch.autograd.grad(rows.sum(), one)[0].item() == 4096
