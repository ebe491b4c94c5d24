"""Every sum over rows is accurate on many rows with a large mean, and repeats on any threads."""

import functools

import numpy as np
import pytest
import torch

from sparse3d_shared import use_backend
from support.frontends import front_end
from support.oracle import assert_accurate, rounded, value_and_grads
from support.sum_cases import CASES, ROWS


@functools.lru_cache(1)
def expectations(name, dtype):
    """The operands, the cotangent, and the formula's results in `dtype` and in float64."""
    case, rng = CASES[name], np.random.default_rng(0)

    def draw(shape):
        # Few distinct values, so that a chain's rounding errors add up and do not cancel.
        return rounded(
            0.37 + rng.integers(0, 2, shape) / 16 + np.arange(shape[-1]) ** 2 / 32, dtype
        )

    operands = [draw(shape) for shape in case.shapes]
    shape = case.formula(*map(torch.from_numpy, operands)).shape
    cotangent = draw(shape or (1,)).reshape(shape)
    if shape == ROWS == operands[0].shape:  # Or a norm's weight gradient would cancel to nothing.
        cotangent = rounded(cotangent + operands[0], dtype)
    results = [value_and_grads(case.formula, operands, cotangent, d) for d in (dtype, "float64")]
    return operands, cotangent, results


def results_of(fe, name, dtype):
    operands, cotangent, _ = expectations(name, dtype)
    layer = functools.partial(CASES[name].layer, fe)
    out, grads = fe.vjp(layer, [fe.array(a, dtype) for a in operands], fe.array(cotangent, dtype))
    assert {fe.dtype_name(each) for each in (out, *grads)} == {dtype}
    return [fe.numpy(each) for each in (out, *grads)]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_sums_over_many_rows(fe, name, dtype):
    plains, references = expectations(name, dtype)[2]
    for backend in ["auto", "portable"] if CASES[name].has_kernels else ["auto"]:
        with use_backend(backend):
            actuals = results_of(fe, name, dtype)
        for number, results in enumerate(zip(actuals, plains, references, strict=True)):
            assert_accurate(f"result {number} on {backend}", *results, dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "layer norm",
        "group norm",
        "batch norm",
        "linear to one channel",
        "convolution to one channel",
        "one factor",
        "mean of all",
    ],
)
def test_the_thread_count_changes_no_bit(name):
    fe, before, rng = front_end("torch"), torch.get_num_threads(), np.random.default_rng(0)
    layer = functools.partial(CASES[name].layer, fe)

    def bits(threads, operands, seed):
        torch.set_num_threads(threads)
        shape = layer(*operands).shape
        cotangent = fe.array(np.random.default_rng(seed).standard_normal(shape), "float32")
        out, grads = fe.vjp(layer, operands, cotangent)
        return [fe.numpy(each).tobytes() for each in (out, *grads)]

    try:
        for seed in range(4):  # One sum may round alike by chance.
            operands = [fe.array(rng.standard_normal(s), "float32") for s in CASES[name].shapes]
            first, *others = (bits(threads, operands, seed) for threads in (1, 2, 3))
            assert others == [first, first]
    finally:
        torch.set_num_threads(before)
