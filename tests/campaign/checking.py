"""Holding a run's features and gradients to the formulas.

Each formula starts from the features that the product gave its step, so forward errors do not add
up, and a maximum or a ReLU takes the same branch. Gradients go back through the whole program, with
a bound on their rounding errors beside them.
"""

from collections import defaultdict

import numpy as np
import torch
from numpy.testing import assert_array_equal

from .running import blaming, run_program

# Relative to the terms of a long sum, which half precision takes in float32.
SUM_ERROR = {"float64": 1e-13, "float32": 4e-6, "float16": 4e-6, "bfloat16": 4e-6}
ROUNDINGS = 4  # Allowed to a step that may round more than once.
THREADS = 3


def check_program(fe, program):
    outcome = run_program(fe, program, 1)
    steps = [step for step in program.steps if step.result is not None]
    nodes = []
    for step in steps:
        with blaming(step):
            nodes.append(_Node(step, outcome.feats))
    _check_gradients(nodes, outcome)
    if program.compares_threads:
        again = run_program(fe, program, THREADS)
        for step in steps:
            name = step.result.name
            with blaming(f"{THREADS} threads against one: {step}"):
                assert_array_equal(again.feats[name], outcome.feats[name])
                # Not the bias, whose gradient is the framework's own sum.
                assert_array_equal(again.gradients[name][:1], outcome.gradients[name][:1])


class _Node:
    """A step whose features are found right, ready to pull gradients back."""

    def __init__(self, step, feats):
        self.step, formula = step, step.formula
        values = [feats[x.name] for x in step.inputs] + [each.values for each in step.parameters]
        values = [torch.from_numpy(each) for each in values]
        self.dtypes = [each.dtype for each in step.inputs + step.parameters]
        self.operands = [each.clone().requires_grad_() for each in values]
        self.sizes = [each.abs().requires_grad_() for each in values]
        self.exact = formula.exact(*self.operands)
        self.terms = (formula.bound(*values) if formula.bound else formula.exact)(*self.sizes)
        allowed = self._rounding(self.exact.detach(), self.terms.detach(), step.result.dtype)
        _assert_within("The features", feats[step.result.name], self.exact.detach(), allowed)

    def pull(self, gradient, error):
        """For each operand, its gradient and the error allowed in it."""
        exact = torch.autograd.grad(self.exact, self.operands, gradient)
        terms = torch.autograd.grad(self.terms, self.sizes, gradient.abs(), retain_graph=True)
        carried = torch.autograd.grad(self.terms, self.sizes, error)
        return [
            (value, inherited + self._rounding(value, size, dtype))
            for value, size, inherited, dtype in zip(
                exact, terms, carried, self.dtypes, strict=True
            )
        ]

    def _rounding(self, exact, terms, dtype):
        if self.step.formula.rounds_once:
            return _spacing(exact, dtype) + SUM_ERROR[dtype] * terms
        return ROUNDINGS * _spacing(terms, dtype) + SUM_ERROR[dtype] * terms


def _check_gradients(nodes, outcome):
    arriving = defaultdict(list)
    for name, cotangent in outcome.cotangents.items():
        arriving[name].append((torch.from_numpy(cotangent), torch.zeros(cotangent.shape).double()))
    for node in reversed(nodes):
        step, y = node.step, node.step.result
        parts, errors = zip(*arriving.pop(y.name), strict=True)
        additions = (len(parts) - 1) * _spacing(sum(part.abs() for part in parts), y.dtype)
        pulled = node.pull(sum(parts), sum(errors) + additions)
        for x, pair in zip(step.inputs, pulled, strict=False):
            arriving[x.name].append(pair)
        with blaming(step):
            pairs = zip(outcome.gradients[y.name], pulled[len(step.inputs) :], strict=True)
            for number, (actual, (exact, allowed)) in enumerate(pairs):
                _assert_within(f"The gradient of parameter {number}", actual, exact, allowed)


def _spacing(values, dtype):
    """At least the distance from each value to the next in `dtype`."""
    limits = torch.finfo(getattr(torch, dtype))
    return limits.eps * (values.abs() + limits.smallest_normal)


def _assert_within(name, actual, exact, allowed):
    exact, allowed = exact.numpy(), allowed.numpy()
    assert actual.shape == exact.shape, f"{name}: shape {actual.shape}, not {exact.shape}"
    wrong = ~(abs(actual - exact) <= allowed)
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{name}: {wrong.sum()} of {wrong.size} values are wrong. The one at {at} is "
            f"{actual[at]}, not {exact[at]} within {allowed[at]:.3g}."
        )
