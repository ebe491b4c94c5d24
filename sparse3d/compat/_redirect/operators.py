"""Operations and kernels that only CUDA has."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import attention

from ..._private import script_like
from .patching import Function, Method, Patch, Target, with_arguments


def _integer_histogram(values: torch.Tensor, bins: int, low: int, high: int) -> torch.Tensor:
    """CUDA's rule, in integers, so that no rounding moves a value on an edge."""
    values = values.flatten().long().cpu()  # On MPS, integer operations have been wrong.
    if low == high and len(values):
        low, high = int(values.min()), int(values.max())
    if low == high:
        low, high = low - 1, high + 1
    if bins <= 0 or high < low:
        raise RuntimeError(f"histc needs bins > 0 and min <= max, got {bins}, {low} and {high}.")
    inside = values[(values >= low) & (values <= high)]
    return ((inside - low) * bins // (high - low)).clamp(max=bins - 1).bincount(minlength=bins)


class _Histc(Function):
    """Segmentation projects count their labels with it, for the intersection over union."""

    def __call__(
        self, /, input: Any, bins: int = 100, min: Any = 0, max: Any = 0, **kw: Any
    ) -> Any:
        is_integer = isinstance(input, torch.Tensor) and not input.is_floating_point()
        if not (Target.is_active and is_integer):
            return self.original(input, bins, min, max, **kw)
        counts = _integer_histogram(input, bins, int(min), int(max)).to(input)
        return counts if kw.get("out") is None else kw["out"].resize_(bins).copy_(counts)


class _HistcMethod(_Histc, Method):
    pass


def _with_fallback(backends: Any) -> list[Any]:
    """A program may allow only CUDA's kernels of attention."""
    chosen = list(backends) if isinstance(backends, list | tuple) else [backends]
    return list(dict.fromkeys([*chosen, attention.SDPBackend.MATH]))


def patches() -> Iterator[Patch]:
    yield with_arguments(attention, "sdpa_kernel", backends=_with_fallback)
    histc = _Histc(torch, "histc")
    script_like(histc, histc.original)
    yield torch, "histc", histc
    yield torch.Tensor, "histc", _HistcMethod(torch.Tensor, "histc")
