"""Running a program on one framework, and checking all but its numbers."""

import contextlib
import gc
import os
import weakref
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from numpy.testing import assert_array_equal

from sparse3d_shared import use_backend
from support.oracle import rounded


class Outcome(NamedTuple):
    """By the name of a step's result."""

    feats: dict
    cotangents: dict  # Of the results that no step reads.
    gradients: dict  # A list, by parameter.


def run_program(fe, program, threads):
    steps = [step for step in program.steps if step.result is not None]
    read = {x.name for step in steps for x in step.inputs}
    rng, feats, caches = np.random.default_rng(0), {}, []
    cotangents = {
        y.name: rounded(rng.standard_normal((len(y.sites), y.channels)), y.dtype)
        for y in (step.result for step in steps)
        if y.name not in read
    }

    def whole(*leaves):
        arrays = _run_steps(fe, program, iter(leaves), feats, caches)
        cast = torch.Tensor.to if fe.name == "torch" else fe.xp.array.astype
        return fe.xp.concatenate([cast(arrays[n], fe.xp.float64).reshape(-1) for n in cotangents])

    with _threads(threads), _no_cycle_collector():
        leaves = [fe.array(each.values, each.dtype) for step in steps for each in step.parameters]
        cotangent = fe.array(np.concatenate([each.ravel() for each in cotangents.values()]))
        found = fe.vjp(whole, leaves, cotangent)[1]
        assert [each.dtype for each in found] == [each.dtype for each in leaves]
        found = iter([fe.numpy(each) for each in found])
        assert not any(cache() is not None for cache in caches), "A cycle keeps a cache alive."
    gradients = {step.result.name: [next(found) for _ in step.parameters] for step in steps}
    return Outcome(feats, cotangents, gradients)


def _run_steps(fe, program, leaves, feats, caches):
    tensors, arrays = {}, {}
    for step in program.steps:
        with blaming(step), use_backend(step.backend):
            operands = [tensors[x.name] for x in step.inputs + step.guides]
            for values, dtype, layout in step.parameters:
                array = next(leaves) if step.result else fe.array(values, dtype)
                operands.append(_laid_out(fe, array, layout))
            if step.result is None:
                _expect_refusal(step.call, fe, *operands)
            else:
                name = step.result.name
                tensors[name] = step.call(fe, *operands)
                arrays[name], feats[name] = tensors[name].feats, fe.numpy(tensors[name].feats)
                assert fe.dtype_name(arrays[name]) == step.result.dtype
            for x in step.inspected:
                _inspect(fe, tensors[x.name], x)
            for x in step.dropped:
                del tensors[x.name]
    for name, x in program.live.items():
        with blaming(f"t{name} at the end"):
            _inspect(fe, tensors[name], x)
            assert_array_equal(fe.numpy(tensors[name].feats), feats[name], "An input was modified.")
            caches.append(weakref.ref(tensors[name]._sites.cache))
    return arrays


def _inspect(fe, tensor, model):
    sites = model.sites
    assert_array_equal(fe.numpy(tensor.coords), sites.coords.astype(np.int32), strict=True)
    assert tuple(tensor.shape) == (sites.batch_size, model.channels)
    assert tuple(tensor.spatial_shape) == sites.spatial_shape
    assert tensor._scale == model.scale
    samples = sites.coords[:, 0]
    assert_array_equal(fe.numpy(tensor.seqlen), np.bincount(samples, minlength=sites.batch_size))
    assert_array_equal(fe.numpy(tensor.batch_broadcast_map), samples)
    queries = np.concatenate([sites.coords[:40], sites.coords[:40] ^ np.array([0, 0, 1, 1])])
    assert_array_equal(
        fe.numpy(fe.sparse_lookup(tensor, fe.array(queries))), sites.rows_of(queries)
    )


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
def _no_cycle_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
