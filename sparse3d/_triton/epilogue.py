"""The last step of a fused product: a residual sum, then an activation."""

import torch
import triton
import triton.language as tl

from sparse3d_shared._backends.fused_product import Epilogue

from .launch import ceil_div, kernel, launch

_BLOCK = 1024


@triton.jit
def finished(
    sums: tl.tensor,
    residual: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
    SLOPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """With no residual and "identity", it compiles to nothing."""
    if residual is not None:
        sums += tl.load(residual + offsets, inside, 0.0).to(tl.float32)
    if ACTIVATION == "relu":
        sums = tl.where(sums < 0, 0.0, sums)  # `tl.maximum` would drop a NaN.
    elif ACTIVATION == "leaky_relu":
        sums = tl.where(sums < 0, sums * SLOPE, sums)
    elif ACTIVATION == "silu":
        sums *= tl.sigmoid(sums)
    return sums


def finish(parts: torch.Tensor, out: torch.Tensor, epilogue: Epilogue) -> torch.Tensor:
    """Fill `out` from the sum of contiguous `parts`, taken in order. It may be the only part."""
    (residual, activation, slope), count = epilogue, out.numel()
    arguments = out, parts, None if residual is None else residual.contiguous(), count, len(parts)
    programs = ceil_div(count, _BLOCK)
    launch(_finish, programs, *arguments, BLOCK=_BLOCK, SLOPE=slope, ACTIVATION=activation)
    return out


@kernel
def _finish(
    out: tl.tensor,
    parts: tl.tensor,
    residual: tl.tensor,
    count: tl.int64,
    part_count: tl.int32,
    BLOCK: tl.constexpr,
    SLOPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, sums = offsets < count, tl.zeros((BLOCK,), tl.float32)
    for part in range(part_count):
        sums += tl.load(parts + count * part + offsets, inside, 0.0).to(tl.float32)
    sums = finished(sums, residual, offsets, inside, SLOPE, ACTIVATION)
    tl.store(out + offsets, sums.to(out.dtype.element_ty), inside)
