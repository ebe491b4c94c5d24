"""Triton's real launcher over a driver that runs nothing, which checks every kernel's arguments.

It replaces Triton's driver, so it belongs in a process of its own.
"""

import torch
from triton.runtime.jit import JITFunction

from benchmarks.gpu_stub import stub_driver

from .compiling import AbsentCard, defined_kernels


def check_launches():
    real_launch, absent = JITFunction.__getitem__, AbsentCard("sm_90")

    def launch_and_record(kernel, grid):
        return lambda *args, **kwargs: absent.compiled.append(
            real_launch(kernel, grid)(*args, **kwargs)
        )

    with stub_driver() as launches:
        JITFunction.__getitem__ = launch_and_record
        absent.plan()
        absent.forward(torch.float16, 256, 256)
        absent.other_kernels()
    assert {kernel.src.fn.fn for kernel in absent.compiled} == defined_kernels()
    assert launches.value == len(absent.compiled)
