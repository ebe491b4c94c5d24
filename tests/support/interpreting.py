"""Making a process with Triton's interpreter as like a GPU as it can be."""

import torch
from triton.runtime import interpreter

from sparse3d._arrays.framework import TORCH
from sparse3d._arrays.plan_ops import DevicePlanOps


def imitate_a_gpu():
    TORCH.plan_ops = lambda like: DevicePlanOps(like.device)
    # Fresh memory then holds NaN or the largest integer, so reading it shows.
    torch.use_deterministic_algorithms(True)

    # Triton 3.6 takes a loop's bounds with `int(array)`, which NumPy 2.4 refuses.
    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
