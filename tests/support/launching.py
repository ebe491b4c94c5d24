"""Triton's real launcher over a driver that runs nothing, which checks every kernel's arguments.

It replaces Triton's driver, so it belongs in a process of its own.
"""

import ctypes
import os
import re
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.nvidia import driver
from triton.runtime.jit import JITFunction

from .compiling import AbsentCard, defined_kernels

SOURCE = Path(__file__).with_name("stub_cuda.c")


def load_stub(folder):
    """Every function that Triton names and the source leaves out does nothing, and succeeds."""
    source, named = SOURCE.read_text(), Path(driver.__file__).with_suffix(".c").read_text()
    named += Path(driver.__file__).read_text()
    missing = {name for name in re.findall(r"\bcu[A-Z]\w+", named) if f" {name}(" not in source}
    names = (name + suffix for name in missing for suffix in ("", "_v2"))
    source += "".join(f"int {name}(void) {{ return 0; }}\n" for name in names)
    library = f"{folder}/libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    os.symlink(library, f"{folder}/libcuda.so")
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    return ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def check_launches():
    real_launch, absent = JITFunction.__getitem__, AbsentCard("sm_90")

    def launch_and_record(kernel, grid):
        return lambda *args, **kwargs: absent.compiled.append(
            real_launch(kernel, grid)(*args, **kwargs)
        )

    with tempfile.TemporaryDirectory() as folder:
        stub, cuda = load_stub(folder), driver.CudaDriver()
        cuda.get_current_device, cuda.get_current_stream = lambda: 0, lambda device: 0
        cuda.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(cuda)
        JITFunction.__getitem__ = launch_and_record
        absent.plan()
        absent.forward(torch.float16, 256, 256)
        absent.other_kernels()
    assert {kernel.src.fn.fn for kernel in absent.compiled} == defined_kernels()
    assert ctypes.c_int.in_dll(stub, "launches").value == len(absent.compiled)
