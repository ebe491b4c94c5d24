"""The first rounds of the random campaign, and proof that its checks can fail."""

import re

import pytest
import torch

import sparse3d
from campaign.checking import check_program
from campaign.machines import FewSites, machine_of, run_round
from campaign.subjects import Native
from support.frontends import Torch
from support.processes import run_python

ROUNDS = 30
KINDS = 75  # Every kind of step, with refusals as one, and every mode.


@pytest.mark.slow
def test_random_programs_match_the_reference_within_bounds():
    arguments = ["--count", str(ROUNDS), "--exit-first", "--no-shrink"]
    script = f"from campaign.__main__ import main; sys.exit(main({arguments}))"
    *kinds, summary = run_python(script, timeout=900).splitlines()
    assert summary.endswith(": 0 failures")
    assert len(kinds) == KINDS


class OneStepARule(FewSites):
    vary = None  # Its four steps cannot shrink apart.


def failure_with(convolution, shrinks=False):
    """The report of the first round that notices this stand-in for `sparse_conv3d`."""
    fe = Torch()
    fe.sparse_conv3d = convolution

    def check(program):
        steps = [step for step in program.steps if "SparseConv3d" in step.details]
        # Second derivatives are checked first, and would take the blame for a wrong gradient.
        if steps and any(step.penalty for step in steps) == (convolution is no_second_derivative):
            check_program(Native(fe), program)

    with pytest.raises(AssertionError) as failure:
        for seed in (seed for seed in range(ROUNDS) if machine_of(seed) is FewSites):
            run_round(seed, check, shrinks, OneStepARule)
    return str(failure.value)


def wrong_taps(x, weight, *bias, **options):
    return sparse3d.sparse_conv3d(x, weight.flip(3), *bias, **options)


def wrong_gradient(x, weight, *bias, **options):
    return sparse3d.sparse_conv3d(x, 2 * weight - weight.detach(), *bias, **options)


def no_second_derivative(x, weight, *bias, **options):
    weight = weight.view_as(weight)
    if weight.requires_grad:
        weight.register_hook(torch.Tensor.detach)
    return sparse3d.sparse_conv3d(x, weight, *bias, **options)


def cycle(*operands, **options):
    loop = [sparse3d.sparse_conv3d(*operands, **options)]
    loop.append(loop)
    return loop[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (wrong_gradient, "The gradient"),
        (no_second_derivative, "Second derivative"),
        (cycle, "A cycle"),
    ],
)
def test_a_fault_is_found(fault, complaint):
    assert complaint in failure_with(fault)


@pytest.mark.slow
def test_a_failure_shrinks():
    report = failure_with(wrong_taps, shrinks=True)
    assert "The features" in report
    assert len(set(re.findall(r"^t\d+ =", report, re.MULTILINE))) == 2, report
