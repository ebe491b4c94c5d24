"""Batches of rows: `VarLenTensor`, and what `SparseTensor` inherits from it."""

import operator
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from support.frontends import HAS_FLOAT64

VALUES = np.arange(1.0, 31).reshape(5, 2, 3) / 8
LENGTHS = [2, 0, 3, 0]
SAMPLE = [0, 0, 2, 2, 2]


@pytest.fixture(params=["varlen", "sparse"])
def x(request, fe):
    if request.param == "sparse":
        return fe.sparse(VALUES, [[b, n, 0, 0] for n, b in enumerate(SAMPLE)], (4,))
    return fe.VarLenTensor(fe.array(VALUES, "float32"), fe.VarLenTensor.layout_from_seqlen(LENGTHS))


def test_structure(fe, x):
    assert (tuple(x.shape), len(x), x.dim(), x.ndim) == ((4, 2, 3), 4, 3, 3)
    assert x.layout == [slice(0, 2), slice(2, 2), slice(2, 5), slice(5, 5)]
    assert fe.list(x.seqlen) == LENGTHS
    assert fe.list(x.cum_seqlen) == [0, 2, 2, 5, 5]
    assert fe.list(x.batch_boardcast_map) == fe.list(x.batch_broadcast_map) == SAMPLE
    assert {fe.dtype_name(a) for a in (x.seqlen, x.cum_seqlen, x.batch_broadcast_map)} == {"int64"}
    assert (-x).seqlen is x.seqlen
    assert "rows=5" in repr(x)


def test_lists_and_default_layout(fe):
    parts = [fe.array(part) for part in (VALUES[:2], VALUES[:0], VALUES[2:])]
    x = fe.VarLenTensor.from_tensor_list(parts)
    assert [fe.list(part) for part in x.to_tensor_list()] == [fe.list(part) for part in parts]
    assert fe.VarLenTensor(x.feats).layout == [slice(0, 5)]


@pytest.mark.parametrize(
    "layout", [[slice(0, 4)], [slice(0, 3), slice(2, 5)], [slice(0, 5, 2)], [5], [slice(0, 5.5)]]
)
def test_layout_must_cover_the_rows(fe, layout):
    with pytest.raises((ValueError, TypeError), match="layout"):
        fe.VarLenTensor(fe.array(VALUES), layout)


def test_casts_and_copies(fe, x):
    casts = {"float16": x.half(), "bfloat16": x.bfloat16(), "float32": x.half().float()}
    if HAS_FLOAT64:
        casts["float64"] = x.double()
    assert {name: fe.dtype_name(y) for name, y in casts.items()} == {name: name for name in casts}
    assert x.to(fe.xp.float16).dtype == x.type(fe.xp.float16).dtype == fe.xp.float16
    for y in (x.clone(), x.detach(), pickle.loads(pickle.dumps(x))):
        assert (type(y), fe.list(y), y.layout) == (type(x), fe.list(x), x.layout)
    x.clone().feats[0] = 0
    assert_array_equal(fe.numpy(x.feats), VALUES)


def test_reshape_unbind_and_cat(fe, x):
    assert tuple(x.reshape(-1).shape) == tuple(x.reshape((6,)).shape) == (4, 6)
    assert tuple(x[1].reshape(3, -1).feats.shape) == (0, 3, 2)
    assert [fe.list(part.seqlen) for part in fe.varlen_unbind(x, 0)] == [[n] for n in LENGTHS]
    assert fe.list(x.unbind(-1)[2]) == VALUES[..., 2].ravel().tolist()
    assert len(x.unbind(-3)) == 4
    assert fe.list(fe.varlen_cat([x, x[1], x]).seqlen) == [*LENGTHS, 0, *LENGTHS]
    assert_array_equal(fe.numpy(fe.varlen_cat([x, -x], -1).feats), np.dstack([VALUES, -VALUES]))
    for attempt in (lambda: x.reshape(5), lambda: x.unbind(3), lambda: fe.varlen_cat([])):
        with pytest.raises(ValueError, match="got|Cannot"):
            attempt()


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_arithmetic(fe, x, op):
    rng = np.random.default_rng(0)
    per_sample, per_row = rng.random((4, 1, 3)) + 1, rng.random((5, 2, 1)) + 1
    operands = [(2, 2), (np.float64(0.5), 0.5), (x * 3, VALUES * 3)]
    for dense, expanded in [(per_sample, per_sample[SAMPLE]), (per_row, per_row), (VALUES[0],) * 2]:
        assert_allclose(
            fe.numpy(op(x, fe.array(dense, "float32")).feats), op(VALUES, expanded), 0, 1e-5
        )
        if fe.name == "torch":  # An MLX array on the left raises instead of deferring to us.
            operands.append((fe.array(dense, "float32"), expanded))
    for operand, expanded in operands:
        assert fe.dtype_name(op(x, operand)) == "float32"
        assert_allclose(fe.numpy(op(x, operand).feats), op(VALUES, expanded), 0, 1e-5)
        assert_allclose(fe.numpy(op(operand, x).feats), op(expanded, VALUES), 0, 1e-5)


@pytest.mark.parametrize("shape", [(3, 2, 3), (4,), (1, 1, 1, 1)])
def test_shape_errors_are_not_swallowed(fe, x, shape):
    with pytest.raises(ValueError, match="fits neither"):
        x + fe.array(np.ones(shape), "float32")


def test_other_layouts_do_not_combine(fe, x):
    with pytest.raises(ValueError, match="equal layouts"):
        x + fe.VarLenTensor(x.feats)


def test_a_per_sample_gradient_is_accurate_in_half_precision(fe):
    x = fe.VarLenTensor(
        fe.array(np.ones((1500, 1)), "bfloat16"), [slice(0, 1024), slice(1024, 1500)]
    )
    _, (grad,) = fe.vjp(lambda scale: (x * scale).feats, [fe.array(np.ones((2, 1)), "bfloat16")])
    assert fe.list(grad) == [1024, 476]


def test_indexing(fe, x):
    mask = [True, False, False, True]
    cases = [(2, [2]), (-1, [3]), (slice(None, None, -2), [3, 1]), ([2, 0, 2], [2, 0, 2]), ([], [])]
    cases += [(mask, [0, 3]), (fe.array(mask), [0, 3]), (fe.array([2, 1]), [2, 1])]
    for index, chosen in cases:
        rows = [row for b in chosen for row in range(5) if SAMPLE[row] == b]
        assert fe.list(x[index].seqlen) == [LENGTHS[b] for b in chosen]
        assert_array_equal(fe.numpy(x[index].feats), VALUES[rows])
    for index, error in [
        (4, IndexError),
        ([True], ValueError),
        (0.5, TypeError),
        ((0, 1), TypeError),
    ]:
        with pytest.raises(error):
            x[index]


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("dim", [None, 0, (0, 2), -3, 1, -1, [1, 2]])
@pytest.mark.parametrize("op", ["sum", "mean", "prod", "std"])
def test_reductions(fe, x, op, dim, keepdim):
    axes = (0, 1, 2) if dim is None else tuple(np.atleast_1d(dim) % 3)
    if 0 in axes:
        expected = getattr(np, op)(VALUES, axes, keepdims=keepdim)
    else:
        filled = [getattr(np, op)(v, (0, *axes), keepdims=True) for v in (VALUES[:2], VALUES[2:])]
        empty = np.full_like(filled[0], op == "prod")
        expected = np.concatenate([filled[0], empty, filled[1], empty])
        expected = expected if keepdim else expected.squeeze(axes)
    actual = fe.numpy(getattr(x, op)(dim, keepdim))
    assert actual.shape == expected.shape
    assert_allclose(actual, expected, 1e-5)


def test_std_neither_cancels_nor_poisons_gradients(fe):
    assert fe.list(fe.VarLenTensor(fe.array([[10000], [10001]], "float32")).std(1)) == [0.5]
    _, (grad,) = fe.vjp(lambda f: fe.VarLenTensor(f).std(1), [fe.array([[3], [3]], "float32")])
    assert fe.list(grad) == [0, 0]


def test_long_sums_keep_their_digits(fe):
    x = fe.VarLenTensor(fe.array(np.full((10**6, 2), 0.1), "float32"))
    assert_allclose(fe.list(x.mean(0)), 0.1, 2e-6)
    assert fe.list(x.half().mean(1)) == [float(np.float16(0.1))]


@given(st.lists(st.integers(0, 4), max_size=4), st.none() | st.integers(0, 5))
def test_to_dense_pads_with_zeros_and_cuts_each_sample(fe, lengths, max_length):
    values = np.arange(1.0, sum(lengths) + 1)[:, None]
    x = fe.VarLenTensor(fe.array(values), fe.VarLenTensor.layout_from_seqlen(lengths))
    expected = np.zeros(
        (len(lengths), max(lengths, default=0) if max_length is None else max_length, 1)
    )
    for sample, part in zip(expected, x.layout, strict=True):
        kept = values[part][: len(sample)]
        sample[: len(kept)] = kept
    dense, mask = x.to_dense(max_length)
    assert_array_equal(fe.numpy(dense), expected, strict=True)
    assert_array_equal(fe.numpy(mask), expected[..., 0] > 0, strict=True)
