"""The shared Metal kernels on MPS tensors, through `torch.mps.compile_shader`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from sparse3d_shared._backends.choice import Backend, BackendBroken, BackendUnfit
from sparse3d_shared._backends.metal.backend import MetalBackend
from sparse3d_shared._backends.metal.kernels import LAUNCH_WORK, THREADS, Kernel, Launch

from .._arrays.framework import TORCH
from .portable import PORTABLE

_METAL_TYPES = {
    torch.float32: "float",
    torch.float16: "half",
    torch.bfloat16: "bfloat",
    torch.int32: "int",
    torch.int64: "long",
}
# The names that MLX gives these attributes, since the kernel bodies are shared.
_POSITIONS = {
    "thread_position_in_grid": "uint3",
    "threadgroup_position_in_grid": "uint3",
    "simdgroup_index_in_threadgroup": "uint",
    "thread_index_in_simdgroup": "uint",
}


class _Gpu:
    def __init__(self) -> None:
        self._work = 0

    def name(self) -> str:
        return getattr(torch.backends.mps, "get_name", lambda: "Apple GPU")()  # Older ones lack it.

    def contiguous(self, array: torch.Tensor) -> torch.Tensor:
        return array.contiguous()

    def dispatch(
        self, launch: Launch, inputs: Sequence[torch.Tensor], dtype: torch.dtype
    ) -> torch.Tensor:
        # PyTorch adds launches to one GPU command until it waits, and macOS kills a long command.
        self._work += launch.work
        if self._work > 4 * LAUNCH_WORK:
            torch.mps.synchronize()
            self._work = launch.work
        out = inputs[0].new_empty(launch.out_shape, dtype=dtype)
        function = _compiled(launch.kernel, tuple(buffer.dtype for buffer in (*inputs, out)))
        # A list goes into the command itself. To upload a tensor, PyTorch would wait for the GPU.
        function(
            *(*inputs, list(launch.sizes), out),
            threads=list(launch.grid),
            group_size=[THREADS, 1, 1],
            arg_casts="int32",
        )
        return out


@functools.cache
def _compiled(kernel: Kernel, dtypes: tuple[torch.dtype, ...]) -> Any:
    library = torch.mps.compile_shader(_source(kernel, dtypes))
    _libraries.append(library)
    return getattr(library, kernel.name(_METAL_TYPES[dtypes[0]]))


def _source(kernel: Kernel, dtypes: tuple[torch.dtype, ...]) -> str:
    """The kernel with a signature. `dtypes` are those of its inputs and its output."""
    *input_types, out_type = (_METAL_TYPES[dtype] for dtype in dtypes)
    buffers = [
        f"const device {kind}* {name}"
        for kind, name in zip(input_types, kernel.inputs, strict=True)
    ]
    buffers += ["constant int* sizes", f"device {out_type}* out"]
    parameters = [f"{buffer} [[buffer({n})]]" for n, buffer in enumerate(buffers)]
    parameters += [f"{kind} {name} [[{name}]]" for name, kind in _POSITIONS.items()]
    name = kernel.name(input_types[0])
    return (
        f"{kernel.header}\n[[kernel]] void {name}({', '.join(parameters)}) {{\n"
        f"typedef {input_types[0]} T;\nconstexpr int STRIPS = {kernel.strips};\n{kernel.body}}}\n"
    )


_libraries: list[Any] = []  # A library owns the pipelines of its functions.
_METAL = MetalBackend(TORCH, PORTABLE, _Gpu())


def _is_on_gpu(feats: torch.Tensor) -> bool:
    return feats.device.type == "mps"


def load(feats: torch.Tensor) -> Backend:
    if not _is_on_gpu(feats):
        raise BackendUnfit(f"the tensor is on {feats.device}")
    if feats.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise BackendUnfit(f"Metal cannot convolve {feats.dtype}")
    if not hasattr(torch.mps, "compile_shader"):
        raise BackendBroken(
            f"PyTorch {torch.__version__} has no torch.mps.compile_shader; upgrade it"
        )
    with torch.autocast(feats.device.type, enabled=False):
        return _METAL.checked(feats)
