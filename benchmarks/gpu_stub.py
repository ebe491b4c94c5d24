"""Triton's real launcher on an sm_90 card that is not there. Needs Linux and a C compiler.

It replaces Triton's driver for good, so it belongs in a process of its own.
"""

import contextlib
import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import triton
from triton.backends.nvidia import driver


@contextlib.contextmanager
def stub_driver() -> Iterator[ctypes.c_int]:
    """Gives the live count of launches."""
    with tempfile.TemporaryDirectory() as folder:
        stub, cuda = _load_stub(folder), driver.CudaDriver()
        cuda.get_current_device, cuda.get_current_stream = lambda: 0, lambda device: 0
        cuda.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(cuda)
        yield ctypes.c_int.in_dll(stub, "launches")


def _load_stub(folder: str) -> ctypes.CDLL:
    """Every function that Triton names and the source leaves out does nothing, and succeeds."""
    source = Path(__file__).with_suffix(".c").read_text()
    named = "".join(Path(driver.__file__).with_suffix(each).read_text() for each in (".c", ".py"))
    missing = {name for name in re.findall(r"\bcu[A-Z]\w+", named) if f" {name}(" not in source}
    names = (name + suffix for name in missing for suffix in ("", "_v2"))
    source += "".join(f"int {name}(void) {{ return 0; }}\n" for name in names)
    library = f"{folder}/libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    os.symlink(library, f"{folder}/libcuda.so")
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    return ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
