"""Running a program on one subject, and checking all but its numbers."""

import contextlib
import functools
import gc
import os
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from numpy.testing import assert_array_equal

from sparse3d_shared import use_backend
from support.oracle import rounded

from .penalties import run_penalty
from .program import COTANGENTS


class Outcome(NamedTuple):
    """By the name of a step's result."""

    feats: dict
    cotangents: dict  # Of the results that no step reads.
    gradients: dict  # A list, by parameter.
    penalties: dict
    survivors: set  # The names of the product's classes whose instances were not freed.


def run_program(subject, program, threads):
    steps = [step for step in program.steps if step.result is not None]
    read, cotangents = {x.name for step in steps for x in step.inputs}, {}
    mean, deviation = COTANGENTS[program.cotangents]
    for y in (step.result for step in steps if step.result.name not in read):
        noise = np.random.default_rng(y.seed).standard_normal((len(y.sites), y.channels))
        cotangents[y.name] = rounded(mean + deviation * noise, y.dtype)
    outcome = Outcome({}, cotangents, {}, {}, set())
    with _threads(threads), _noting_survivors(outcome.survivors):
        found = iter(_gradients(subject, program, steps, outcome))
    outcome.gradients.update({s.result.name: [next(found) for _ in s.parameters] for s in steps})
    return outcome


def _gradients(subject, program, steps, outcome):
    fe, cotangents = subject.fe, outcome.cotangents

    def whole(*leaves):
        arrays = _run_steps(subject, program, iter(leaves), outcome)
        flat = [subject.cast(arrays[name], "float64").reshape(-1) for name in cotangents]
        return fe.xp.concatenate(flat)

    leaves = [fe.array(each.values, each.dtype) for step in steps for each in step.parameters]
    cotangent = fe.array(np.concatenate([each.ravel() for each in cotangents.values()]))
    try:
        found = fe.vjp(whole, leaves, cotangent)[1]
    finally:
        subject.lent.clear()
    assert [each.dtype for each in found] == [each.dtype for each in leaves]
    return [fe.numpy(each) for each in found]


def _run_steps(subject, program, leaves, outcome):
    fe, feats, tensors, arrays = subject.fe, outcome.feats, {}, {}
    for step in program.steps:
        with blaming(step), use_backend(step.backend):
            operands = [tensors[x.name] for x in step.inputs + step.guides]
            for values, dtype, layout in step.parameters:
                array = next(leaves) if step.result else fe.array(values, dtype)
                operands.append(_laid_out(fe, array, layout))
            call = functools.partial(_call, subject, step)
            if step.result is None:
                _expect_refusal(call, *operands)
            else:
                name = step.result.name
                if step.penalty:  # First, so that the step meets the caches that this leaves.
                    outcome.penalties[name] = run_penalty(subject, step, call, operands, feats)
                tensors[name] = call(*operands)
                arrays[name] = subject.feats(tensors[name])
                feats[name], dtype = fe.numpy(arrays[name]), fe.dtype_name(arrays[name])
                assert dtype == step.result.dtype, f"The result is {dtype}."
            for x in step.inspected:
                subject.inspect(tensors[x.name], x)
            for x in step.dropped:
                del tensors[x.name]
    for name, x in program.live.items():
        with blaming(f"t{name} at the end"):
            subject.inspect(tensors[name], x)
            now = fe.numpy(subject.feats(tensors[name]))
            assert_array_equal(now, feats[name], "An input was modified.")
    if program.edits:
        subject.spoil(tensors.values())
    return arrays


def _call(subject, step, *operands):
    if step.autocast and subject.name == "torch":
        with torch.autocast("cpu", getattr(torch, step.autocast)):
            return step.call(subject, *operands)
    if step.lowered:  # MLX has no autocast, so its users cast.
        tensors = len(step.inputs + step.guides)
        operands = [
            *(x.to(getattr(subject.xp, step.lowered)) for x in operands[:tensors]),
            *(subject.cast(array, step.lowered) for array in operands[tensors:]),
        ]
    return step.call(subject, *operands)


def _expect_refusal(call, *operands):
    try:
        call(*operands)
    except (ValueError, TypeError):
        return
    raise AssertionError("This step should have been refused.")


def _laid_out(fe, array, layout):
    """The same values, placed otherwise in memory."""
    contiguous = torch.Tensor.contiguous if fe.name == "torch" else fe.xp.contiguous
    if layout == "strided":
        return fe.xp.stack([fe.xp.ones_like(array), array], -1)[..., 1]
    if layout == "reversed" and fe.name == "mlx":  # PyTorch has no negative strides.
        return contiguous(array[::-1])[::-1]
    return array if layout == "contiguous" else contiguous(array.swapaxes(0, -1)).swapaxes(0, -1)


@contextlib.contextmanager
def blaming(culprit):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{culprit}\n{type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with mock.patch.dict(os.environ, OMP_NUM_THREADS=str(count)):
            yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def _noting_survivors(names):
    """Objects of the product that hold indices, and that reference counts alone did not free."""
    gc.disable()
    try:
        gc.collect(0)  # What is made from here on stays in the youngest generation.
        yield
        names.update(type(each).__name__ for each in gc.get_objects(0) if _holds_indices(each))
    finally:
        gc.enable()


def _holds_indices(thing):
    if not str(type(thing).__module__).startswith("sparse3d"):
        return False
    parts = gc.get_referents(thing)
    parts += [value for part in parts if isinstance(part, dict) for value in part.values()]
    return any(isinstance(part, np.ndarray) and part.dtype.kind == "i" for part in parts)
