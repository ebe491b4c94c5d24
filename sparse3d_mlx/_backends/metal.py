"""The shared Metal kernels through `mx.fast.metal_kernel`."""

import functools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from sparse3d_shared._backends.choice import Backend, BackendUnfit
from sparse3d_shared._backends.metal.backend import MetalBackend
from sparse3d_shared._backends.metal.kernels import THREADS, Kernel, Launch

from .._arrays.framework import MLX
from .portable import PORTABLE


class _Gpu:
    def name(self) -> str:
        return str(mx.device_info()["device_name"])

    def contiguous(self, array: mx.array) -> mx.array:
        return mx.contiguous(array)

    def dispatch(self, launch: Launch, inputs: Sequence[mx.array], dtype: mx.Dtype) -> mx.array:
        element_type = inputs[0].dtype
        (out,) = _built(launch.kernel, str(element_type).rpartition(".")[2])(
            inputs=[*map(_in_device_memory, inputs), mx.array(launch.sizes, mx.int32)],
            template=[("T", element_type), ("STRIPS", launch.kernel.strips)],
            grid=launch.grid,
            threadgroup=(THREADS, 1, 1),
            output_shapes=[launch.out_shape],
            output_dtypes=[dtype],
        )
        return out


def _in_device_memory(array: mx.array) -> mx.array:
    """MLX declares an input of under 8 elements `constant`: other code under the same name."""
    return array if array.size >= 8 else mx.pad(array.flatten(), (0, 8))


@functools.cache
def _built(kernel: Kernel, element_type: str) -> Any:
    return mx.fast.metal_kernel(
        name=kernel.name(element_type),
        input_names=[*kernel.inputs, "sizes"],
        output_names=["out"],
        source=kernel.body,
        header=kernel.header,
    )


_METAL = MetalBackend(MLX, PORTABLE, _Gpu())


def _is_on_gpu() -> bool:
    return mx.default_device().type == mx.gpu and mx.metal.is_available()


def load(feats: mx.array) -> Backend:
    if not _is_on_gpu():
        raise BackendUnfit("MLX's default device is not an Apple GPU")
    if feats.dtype not in (mx.float32, mx.float16, mx.bfloat16):
        raise BackendUnfit(f"Metal cannot convolve {feats.dtype}")
    return _METAL.checked(feats)
