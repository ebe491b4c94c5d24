"""An Apple GPU's stand-in: the source that a framework would compile runs as C++ instead.

Only the last call of each framework is replaced, so the product picks the kernels, grids and
buffers. Kernels are built with AddressSanitizer, and each buffer is allocated at its exact size.
"""

import os
import re
import shutil
import struct
import subprocess
import sys
import types

import numpy as np
import pytest

from support.processes import ROOT

HEADERS = ROOT / "tests" / "support" / "metal"
COMPILER = shutil.which("g++") if sys.platform == "linux" else None
# What MLX puts before a custom kernel.
MLX_PRELUDE = "#include <metal_stdlib>\ntypedef half float16_t;\ntypedef bfloat bfloat16_t;\n"


class Emulator:
    def __init__(self, folder):
        self.folder, self.programs, self.launches = folder, {}, []
        self._compile(
            "-O2", "-fcf-protection=none", "-c", HEADERS / "runtime.cpp", "-o", "runtime.o"
        )

    def _compile(self, *arguments):
        command = [COMPILER, "-std=c++17", "-I", HEADERS, *arguments]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)

    def program(self, source):
        if source not in self.programs:
            path = self.folder / f"kernel{len(self.programs)}"
            path.with_suffix(".cpp").write_text(as_cpp(source))
            warnings = "-Werror=narrowing", "-Wno-attributes"
            # Unoptimised, each barrier keeps its own address, and the build is quickest.
            options = "-O0", "-fsanitize=address", *warnings
            self._compile(*options, path.with_suffix(".cpp"), "runtime.o", "-o", path)
            self.programs[source] = path
        return self.programs[source]

    def launch(self, source, grid, group, inputs, out_bytes):
        """The output's bytes. They start as NaN, so that an element left unwritten shows."""
        self.launches.append(tuple(grid))
        message = [struct.pack("7q", *grid, *group, len(inputs) + 1)]
        for buffer in (*inputs, b"\xff" * out_bytes):
            message += [struct.pack("q", len(buffer)), buffer]
        options = "detect_leaks=0:detect_stack_use_after_return=0:symbolize=0"
        done = subprocess.run(
            [self.program(source)],
            input=b"".join(message),
            capture_output=True,
            env=os.environ | {"ASAN_OPTIONS": options},
        )
        if done.returncode:
            raise RuntimeError(f"The kernel failed: {done.stderr.decode()[:2000]}")
        return np.frombuffer(done.stdout, np.uint8).copy()


def as_cpp(source):
    """A Metal library with one kernel, plus the `run_thread` that calls it."""
    name, parameters = re.search(r"\[\[kernel\]\] void (\w+)\((.*?)\) \{", source, re.S).groups()
    if instance := re.search(r"^template \[\[host_name.* (\w+<[^<>]*>);$", source, re.M):
        name, source = instance[1], source.replace(instance[0], "")
    arguments = [
        f"({kind})buffers[{index}]" if index else f"position.{attribute}"
        for kind, attribute, index in re.findall(
            r"([^,]+) \w+ \[\[(\w+)(?:\((\d+)\))?\]\]", parameters
        )
    ]
    source = re.sub(
        r"^threadgroup (\w+ (\w+)\[.*\];)",
        r"static \1 emulated::share(\2, sizeof \2);",
        source,
        flags=re.M,
    )
    call = f"{name}({', '.join(arguments)});"
    return (
        f"{source}\nvoid emulated::run_thread(void** buffers, const Position& position) {{{call}}}"
    )


def emulate_torch(emulator, monkeypatch):
    import torch

    from sparse3d import _backends
    from sparse3d._backends import metal

    def compile_shader(source):
        def function(*arguments, threads, group_size, arg_casts="int64"):
            # A Metal buffer has no strides, so a view that is not contiguous must fail here.
            *inputs, out = (
                np.array(each, arg_casts)
                if isinstance(each, list)
                else each.detach().view(-1).view(torch.uint8).numpy()
                for each in arguments
            )
            inputs = [array.tobytes() for array in inputs]
            out[:] = emulator.launch(source, threads, group_size, inputs, len(out))

        emulator.program(source)
        return types.SimpleNamespace(**{re.search(r"\]\] void (\w+)", source)[1]: function})

    monkeypatch.setattr(torch._C, "_mps_compileShader", compile_shader, raising=False)
    if not hasattr(torch.mps, "compile_shader"):  # An old PyTorch can still drive the emulator.
        monkeypatch.setattr(torch.mps, "compile_shader", compile_shader, raising=False)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: emulator.launches.append("wait"))
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "emulator", raising=False)
    monkeypatch.setattr(metal, "_is_on_gpu", lambda feats: True)
    monkeypatch.setattr(_backends.cpu, "load", _unfit)
    metal._compiled.cache_clear()
    return metal


def emulate_mlx(emulator, monkeypatch):
    import mlx.core as mx

    from sparse3d_mlx import _backends
    from sparse3d_mlx._backends import metal

    build = mx.fast.metal_kernel
    try:
        mx.export_function(
            lambda record: None, lambda a: build("k", [], ["out"], "") and -a, mx.ones(1)
        )
    except RuntimeError as error:
        if "No Metal back-end" not in str(error):
            raise
        pytest.skip(f"MLX {mx.__version__} writes no kernel source without a GPU")

    def metal_kernel(**definition):
        def kernel(inputs, **options):
            # While it exports, MLX checks the arguments and writes the source with no GPU present.
            records = []
            blanks = [mx.zeros(array.shape, array.dtype) for array in inputs]
            mx.export_function(
                records.append, lambda *a: build(**definition)(inputs=a, **options), *blanks
            )
            (record,) = (each for each in records if each.get("name") == "CustomKernel")
            source, ((_, shape, dtype),) = record["arguments"][1], record["outputs"]
            buffers = [
                np.array(mx.contiguous(a.flatten()).view(mx.uint8)).tobytes() for a in inputs
            ]
            geometry, size = (options["grid"], options["threadgroup"]), np.prod(shape) * dtype.size
            out = emulator.launch(MLX_PRELUDE + source, *geometry, buffers, size)
            return [mx.array(out).view(dtype).reshape(shape)]

        return kernel

    monkeypatch.setattr(mx.fast, "metal_kernel", metal_kernel)
    monkeypatch.setattr(metal, "_is_on_gpu", lambda: True)
    monkeypatch.setattr(_backends.cpu, "load", _unfit)
    metal._built.cache_clear()
    return metal


def _unfit(*operands):
    from sparse3d_shared._backends.choice import BackendUnfit

    raise BackendUnfit("the emulated device is a GPU")
