"""torch_scatter's functions against loops over the groups."""

import importlib
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparse3d import compat
from sparse3d.compat._torch_scatter import composite, scatter, segments

INF = math.inf
REDUCTIONS = {
    "sum": lambda group: group.sum(),
    "mean": lambda group: group.mean(),
    "mul": lambda group: group.prod(),
    "min": lambda group: group[group.argmin()],
    "max": lambda group: group[group.argmax()],
}


def by_loops(src, index, dim, size, reduce, empty=0.0):
    """`index` has the shape of `src`."""
    src, index = src.movedim(dim, -1), index.movedim(dim, -1)
    lanes = zip(src.flatten(0, -2), index.flatten(0, -2), strict=True)
    groups = [values[labels == label] for values, labels in lanes for label in range(size)]
    results = [reduce(group) if len(group) else group.sum() + empty for group in groups]
    return torch.stack(results).reshape(*src.shape[:-1], size).movedim(-1, dim)


def assert_same_with_gradient(actual, expected, src):
    torch.testing.assert_close(actual, expected)
    weights = torch.randn_like(expected)
    gradients = [torch.autograd.grad(each, src, weights) for each in (actual, expected)]
    torch.testing.assert_close(*gradients)


@st.composite
def cases(draw):
    """Small whole numbers, so with ties and zeros; an index in each of its broadcast forms."""
    torch.manual_seed(draw(st.integers(0, 999)))
    shape, dim = [draw(st.integers(1, 3)) for _ in range(3)], draw(st.integers(0, 2))
    shape[dim] = draw(st.integers(0, 6))
    src = torch.randint(-2, 3, shape).double().requires_grad_()
    axes = draw(st.integers(dim, 3))
    if axes == dim:
        index = torch.randint(0, 4, [shape[dim]])
        return (
            src,
            index,
            dim,
            index.reshape([-1 if a == dim else 1 for a in range(3)]).expand(shape),
        )
    index = torch.randint(0, 4, shape[:axes])
    return src, index, dim, index.reshape(shape[:axes] + [1] * (3 - axes)).expand(shape)


@settings(max_examples=80)
@given(cases(), st.sampled_from(list(REDUCTIONS)), st.booleans())
def test_scatter_matches_loops(case, reduce, from_the_end):
    src, index, dim, full = case
    expected = by_loops(src, full, dim, 5, REDUCTIONS[reduce], float(reduce == "mul"))
    arguments = index, dim - 3 * from_the_end, None, 5, reduce
    assert_same_with_gradient(scatter.scatter(src, *arguments), expected, src)
    torch.testing.assert_close(scatter.scatter(src.detach(), *arguments), expected)


@settings(max_examples=60)
@given(cases(), st.sampled_from(["sum", "mean", "min", "max"]), st.booleans())
def test_segments_match_loops(case, reduce, is_shared):
    src, _, dim, _ = case
    length, leading = src.shape[dim], [1] * dim if is_shared else src.shape[:dim]
    indptr = torch.randint(0, length + 1, [*leading, 4]).sort().values
    index = (torch.arange(length)[:, None] >= indptr[..., None, :]).sum(-1)
    full = index.reshape(*index.shape, *[1] * (2 - dim)).expand(src.shape)
    expected = by_loops(src, full, dim, 5, REDUCTIONS[reduce])
    actual = segments.segment_csr(src, indptr, reduce=reduce)
    assert actual.is_contiguous()
    torch.testing.assert_close(actual, expected.narrow(dim, 1, 3))
    assert_same_with_gradient(segments.segment_coo(src, index, None, 5, reduce), expected, src)
    expected = by_loops(src, full, dim, 5, REDUCTIONS[reduce]).narrow(dim, 1, 3)
    assert_same_with_gradient(actual, expected, src)


@settings(max_examples=30)
@given(cases())
def test_composites_match_loops(case):
    src, index, dim, full = case

    def log_sums():
        return by_loops(src, full, dim, 5, lambda group: group.logsumexp(0))

    actual = composite.scatter_logsumexp(src, index, dim, dim_size=5)
    assert_same_with_gradient(actual, log_sums(), src)
    actual = composite.scatter_log_softmax(src, index, dim)
    assert_same_with_gradient(actual, src - log_sums().gather(dim, full), src)
    actual = composite.scatter_softmax(src, index, dim)
    assert_same_with_gradient(actual, (src - log_sums().gather(dim, full)).exp(), src)
    for unbiased in (False, True):

        def deviation(group, unbiased=unbiased):
            divisor = max(len(group) - unbiased, 1) + 1e-6
            return ((group - group.mean()).square().sum() / divisor).sqrt()

        actual = composite.scatter_std(src, index, dim, None, 5, unbiased)
        torch.testing.assert_close(actual, by_loops(src, full, dim, 5, deviation))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.int64])
def test_a_tie_goes_to_the_first_and_an_empty_group_points_past_the_end(dtype):
    src, index = torch.tensor([-3, -1, -1, 5, 5], dtype=dtype), torch.tensor([0, 0, 0, 2, 2])
    indptr = torch.tensor([0, 3, 3, 5])
    for values, positions in (
        scatter.scatter_max(src, index),
        segments.segment_max_coo(src, index),
        segments.segment_max_csr(src, indptr),
    ):
        assert (values.dtype, positions.dtype) == (dtype, torch.int64)
        assert (values.tolist(), positions.tolist()) == ([-1, 0, 5], [1, 5, 3])
    for values, positions in (
        scatter.scatter_min(src, index),
        segments.segment_min_coo(src, index),
        segments.segment_min_csr(src, indptr),
    ):
        assert (values.tolist(), positions.tolist()) == ([-3, 0, 5], [0, 5, 3])


def test_nan_and_the_losing_infinity_never_win():
    src, index = torch.tensor([math.nan, 1, -INF, math.nan, INF]), torch.tensor([0, 0, 1, 2, 3])
    values, positions = scatter.scatter_max(src, index)
    assert (values.tolist(), positions.tolist()) == ([1, 0, 0, INF], [1, 5, 5, 4])
    lowest = torch.finfo(src.dtype).min
    values = segments.segment_csr(src, torch.tensor([0, 2, 3, 3]), reduce="max")
    assert values.tolist() == [1, lowest, 0]


def test_integer_means_round_down_in_scatter_and_towards_zero_in_segments():
    src, index = torch.tensor([-1, -2, 2**60 + 1]), torch.tensor([0, 0, 1])
    assert scatter.scatter_mean(src, index).tolist() == [-2, 2**60 + 1]
    assert segments.segment_mean_coo(src, index).tolist() == [-1, 2**60 + 1]
    assert segments.segment_mean_csr(src, torch.tensor([0, 2, 3])).tolist() == [-1, 2**60 + 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_summed_in_float32(dtype):
    src, index = torch.ones(4096, dtype=dtype), torch.zeros(4096, dtype=torch.int64)
    for reduce, expected in (("sum", 4096), ("mean", 1)):
        result = scatter.scatter(src, index, reduce=reduce)
        assert (result.dtype, result.item()) == (dtype, expected)
    assert composite.scatter_softmax(src, index).unique().tolist() == [1 / 4096]


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [
        ("sum", [10, 4, 7]),
        ("mean", [5, 4, 7]),
        ("mul", [20, 4, 12]),
        ("min", [1, 4, 3]),
        ("max", [5, 4, 4]),
    ],
)
def test_out_takes_part_and_receives_the_result(reduce, expected):
    src, index = torch.tensor([1.0, 5, 3]).double(), torch.tensor([0, 0, 2])
    out = src.new_full([3], 4)
    assert scatter.scatter(src, index, 0, out, reduce=reduce) is out
    assert out.tolist() == expected

    def onto(src, start):
        return scatter.scatter(src, index, 0, start.clone(), reduce=reduce)

    assert torch.autograd.gradcheck(
        onto, (src.requires_grad_(), src.new_full([3], 4).requires_grad_())
    )


def test_out_in_the_other_families():
    src, index, indptr = torch.tensor([1.0, 3]), torch.tensor([0, 0]), torch.tensor([0, 2, 2])
    out = torch.tensor([3.0, 7])
    assert scatter.scatter_max(src, index, out=out)[1].tolist() == [2, 2]
    composite.scatter_logsumexp(src, index, out=out)
    torch.testing.assert_close(out, torch.tensor([math.log(math.e + 2 * math.e**3), 7]))
    assert segments.segment_csr(src, indptr, out) is out
    assert out.tolist() == [4, 0]
    out = torch.full([5], 9.0)
    segments.gather_csr(src, torch.tensor([1, 2, 4]), out)
    assert out.tolist() == [9, 1, 3, 3, 9]


def test_gathers_repeat_rows():
    src = torch.randn(2, 3, 2, requires_grad=True)
    index, indptr = torch.tensor([[0, 0, 2], [1, 2, 2]]), torch.tensor([[0, 2, 2, 3], [0, 0, 1, 3]])
    for gather, by in ((segments.gather_coo, index), (segments.gather_csr, indptr)):
        assert_same_with_gradient(gather(src, by), src[torch.arange(2)[:, None], index], src)
        assert_same_with_gradient(gather(src[0], by[0]), src[0, index[0]], src)


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_results_can_be_edited_in_place(reduce):
    src = torch.tensor([[2.0], [-1]], requires_grad=True)
    segments.segment_csr(src, torch.arange(3), reduce=reduce).relu_().sum().backward()
    scatter.scatter(src, torch.arange(2), 0, reduce=reduce).relu_().sum().backward()
    assert src.grad.tolist() == [[2], [0]]


def test_bad_input_is_refused():
    src, index = torch.ones(3), torch.tensor([0, 1, 1])
    for indptr in ([0, 2, 1], [0, 4], [-1, 3]):
        with pytest.raises(ValueError, match="indptr must not decrease"):
            segments.segment_csr(src, torch.tensor(indptr))
    with pytest.raises(ValueError, match="reduce must be"):
        segments.segment_csr(src, index, reduce="mul")
    with pytest.raises(TypeError, match="index must be int64"):
        scatter.scatter(src, index.float())
    with pytest.raises(ValueError, match="floating point"):
        composite.scatter_softmax(index, index)
    with pytest.raises(ValueError, match="out must have shape"):
        segments.segment_csr(src, torch.tensor([0, 3]), torch.ones(2))
    with pytest.raises(RuntimeError, match="out of bounds"):
        scatter.scatter(src, index, dim_size=1)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_every_function_is_installed_and_compiles_with_torchscript():
    compat.install("torch_scatter")
    package = importlib.import_module("torch_scatter")
    assert len(package.__all__) == 25
    src, index = torch.randn(3), torch.tensor([0, 1, 2, 3])
    for name in package.__all__:
        function, by = getattr(package, name), index if "csr" in name else index[:3] // 2
        torch.testing.assert_close(torch.jit.script(function)(src, by), function(src, by))
    softmax = importlib.import_module("torch_scatter.composite").scatter_softmax
    assert softmax is package.scatter_softmax
