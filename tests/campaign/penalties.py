"""Second derivatives of one step, as a gradient penalty takes them.

The loss is `sum(c * y)` or `sum(c * abs(y))`, and the penalty is the product of its gradients with
fixed directions. Its derivatives by the operands and by `c` differentiate every backward rule.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from support.oracle import rounded


class Penalty(NamedTuple):
    cotangent: np.ndarray
    signs: np.ndarray  # The slopes of `abs` at the product's result, or ones.
    directions: list
    derivatives: list  # By each operand, and then by the cotangent.


def run_penalty(subject, step, call, operands, feats):
    fe, y, count = subject.fe, step.result, len(step.inputs)
    values = [feats[x.name] for x in step.inputs] + [each.values for each in step.parameters]
    dtypes = [each.dtype for each in (*step.inputs, *step.parameters, y)]
    if step.formula.is_curved:
        dtypes = ["float64"] * len(dtypes)
    shapes, rng = [each.shape for each in values], np.random.default_rng(y.seed)
    *directions, cotangent = (
        rounded(rng.standard_normal(shape), step.lowered or dtype)
        for shape, dtype in zip([*shapes, (len(y.sites), y.channels)], dtypes, strict=True)
    )
    signs = np.ones_like(cotangent)

    def function(*arrays):
        inputs = map(subject.replace, operands[:count], arrays)
        guides = operands[count : count + len(step.guides)]
        out = subject.feats(call(*inputs, *guides, *arrays[count:]))
        if step.penalty == "linear":
            return out
        signs[:] = np.sign(fe.numpy(out))
        return abs(out)

    primals, tangents = (list(map(fe.array, each, dtypes)) for each in (values, directions))
    differentiate = differentiate_twice if fe.name == "torch" else _in_mlx(fe.xp)
    found = differentiate(function, primals, fe.array(cotangent, dtypes[-1]), tangents)
    return Penalty(cotangent, signs, directions, [fe.numpy(each) for each in found])


@sdpa_kernel(SDPBackend.MATH)  # PyTorch's fused attention has only first derivatives.
def differentiate_twice(function, primals, cotangent, directions):
    leaves = [each.detach().requires_grad_() for each in (*primals, cotangent)]
    loss = (function(*leaves[:-1]) * leaves[-1]).sum()
    gradients = torch.autograd.grad(loss, leaves[:-1], create_graph=True)
    penalty = sum((g * d).sum() for g, d in zip(gradients, directions, strict=True))
    found = torch.autograd.grad(penalty, leaves, materialize_grads=True)
    return [each.clone() for each in found]  # Autograd's zeros may have no storage.


def _in_mlx(mx):
    def differentiate(function, primals, cotangent, directions):
        def penalty(leaves):
            _, gradients = mx.vjp(function, leaves[:-1], leaves[-1:])
            return sum((g * d).sum() for g, d in zip(gradients, directions, strict=True))

        return mx.grad(penalty)([*primals, cotangent])

    return differentiate
