"""spconv's timer of its own CUDA kernels. As in its CPU build, it records nothing."""

import contextlib


class CUDAKernelTimer:
    def __init__(self, enable: bool = True) -> None:
        self.enable = False

    def namespace(self, name: str) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def record(self, name: str, stream: int = 0) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def get_all_pair_time(self) -> dict[str, float]:
        return {}
