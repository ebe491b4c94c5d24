"""Holding a run's features and gradients to the formulas.

Each formula starts from the features that the product gave its step, so forward errors do not add
up, and a maximum or a ReLU takes the same branch. Gradients go back through the whole program, with
a bound on their rounding errors beside them.
"""

from collections import defaultdict

import numpy as np
import torch
from numpy.testing import assert_array_equal

from support.frontends import EPSILON
from support.oracle import rounded

from .penalties import differentiate_twice
from .running import blaming, run_program

# Relative to the terms of a long sum, which half precision takes in float32.
SUM_ERROR = {"float64": 1e-13, "float32": 4e-6, "float16": 4e-6, "bfloat16": 4e-6}
ROUNDINGS = 4  # Allowed to a step that may round more than once.
THREADS = 3
# A curved step's second derivatives are taken in float64, and held to this share of the largest.
CURVED_ERROR = 1e-10


def check_program(subject, program):
    with blaming(f"On {subject.name}:\n{program}\n"):
        _check_program(subject, program)


def _check_program(subject, program):
    outcome = run_program(subject, program, 1)
    # A first import or compilation leaves cycles through the caller's frames, but only once.
    if outcome.survivors and (names := run_program(subject, program, 1).survivors):
        raise AssertionError(f"A cycle or a global keeps these alive: {sorted(names)}.")
    steps = [step for step in program.steps if step.result is not None]
    nodes = []
    for step in steps:
        with blaming(step):
            nodes.append(_Node(step, outcome.feats))
            if step.penalty:
                nodes[-1].check_penalty(outcome.penalties[step.result.name])
    _check_gradients(nodes, outcome)
    if program.compares_threads:
        again = run_program(subject, program, THREADS)
        for step in steps:
            name = step.result.name
            with blaming(f"{THREADS} threads against one: {step}"):
                assert_array_equal(again.feats[name], outcome.feats[name])
                for pair in zip(again.gradients[name], outcome.gradients[name], strict=True):
                    assert_array_equal(*pair)


class _Node:
    """A step whose features are found right, ready to pull gradients back."""

    def __init__(self, step, feats):
        self.step, formula = step, step.formula
        values = [feats[x.name] for x in step.inputs] + [each.values for each in step.parameters]
        self.dtypes = [step.lowered or each.dtype for each in step.inputs + step.parameters]
        values = [torch.from_numpy(each) for each in map(rounded, values, self.dtypes)]
        self.operands = [each.clone().requires_grad_() for each in values]
        self.sizes = [each.abs().requires_grad_() for each in values]
        self.exact = formula.exact(*self.operands)
        self.bound = formula.bound(*values) if formula.bound else formula.exact
        self.terms = self.bound(*self.sizes)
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

    def check_penalty(self, penalty):
        cotangent, signs = torch.from_numpy(penalty.cotangent), torch.from_numpy(penalty.signs)
        directions, formula = list(map(torch.from_numpy, penalty.directions)), self.step.formula
        exact = differentiate_twice(
            lambda *operands: formula.exact(*operands) * signs, self.operands, cotangent, directions
        )
        if formula.is_curved:
            largest = max(abs(each.numpy()).max(initial=1) for each in exact)
            allowed = [torch.full_like(each, CURVED_ERROR * largest) for each in exact]
        else:
            sizes = self.sizes, cotangent.abs(), [each.abs() for each in directions]
            terms = differentiate_twice(self.bound, *sizes)
            # Each passes through a first derivative, which may be in any of the step's dtypes.
            dtype = max([*self.dtypes, self.step.result.dtype], key=EPSILON.get)
            allowed = [_many_roundings(each, dtype) for each in terms]
        for number, three in enumerate(zip(penalty.derivatives, exact, allowed, strict=True)):
            _assert_within(f"Second derivative {number}", *three)

    def _rounding(self, exact, terms, dtype):
        if self.step.formula.rounds_once:
            return _spacing(exact, dtype) + SUM_ERROR[dtype] * terms
        return _many_roundings(terms, dtype)


def _many_roundings(terms, dtype):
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
