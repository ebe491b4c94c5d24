"""`o_voxel.serialize`: a voxel's place along a Z-order or Hilbert curve through 1024^3 cells."""

from collections.abc import Sequence

import torch

from sparse3d_shared._core.checks import check_choice
from sparse3d_shared._core.plan_ops import PlanArray
from sparse3d_shared._ops.meshes.triangles import check_triples

from ..._arrays.framework import TORCH

_BITS = 10


def encode_seq(
    coords: torch.Tensor, permute: Sequence[int] = (0, 1, 2), mode: str = "z_order"
) -> torch.Tensor:
    """(N,) int32 codes of (N, 3) coordinates, whose columns count in the order `permute`."""
    _check_curve(permute, mode)
    TORCH.check_array("coords", coords)
    check_triples(TORCH, "coords", coords, "numbers")
    values = _planned("coords", coords, _BITS)
    axes = [values[:, column] for column in permute]
    if mode == "hilbert":  # Skilling, "Programming the Hilbert curve", 2004.
        for bit in range(_BITS - 1, 0, -1):
            for axis in range(3):
                _turn(axes, axis, bit)
    code = axes[0] & 0
    for bit in range(_BITS):
        for axis in range(3):
            code |= ((axes[axis] >> bit) & 1) << (3 * bit + 2 - axis)
    if mode == "hilbert":  # From a Gray code.
        for shift in (1, 2, 4, 8, 16):
            code ^= code >> shift
    return TORCH.from_plan(code, coords)


def decode_seq(
    code: torch.Tensor, permute: Sequence[int] = (0, 1, 2), mode: str = "z_order"
) -> torch.Tensor:
    """The (N, 3) int32 coordinates that `encode_seq` gave these codes."""
    _check_curve(permute, mode)
    TORCH.check_array("code", code)
    if code.ndim != 1 or not TORCH.is_integer(code):
        raise ValueError(f"code must be (N,) integers, got {code.dtype} of {tuple(code.shape)}.")
    values = _planned("code", code, 3 * _BITS)
    if mode == "hilbert":
        values = values ^ (values >> 1)
    axes = [values & 0 for _ in range(3)]
    for bit in range(_BITS):
        for axis in range(3):
            axes[axis] |= ((values >> (3 * bit + 2 - axis)) & 1) << bit
    if mode == "hilbert":
        for bit in range(1, _BITS):
            for axis in (2, 1, 0):
                _turn(axes, axis, bit)
    columns = [axes[list(permute).index(column)] for column in range(3)]
    return TORCH.from_plan(TORCH.plan_ops(code).xp.stack(columns, 1), code)


def _turn(axes: list[PlanArray], axis: int, bit: int) -> None:
    """Invert the first axis below `bit` where `axis` has that bit, else swap the two there."""
    below, is_set = (1 << bit) - 1, (axes[axis] >> bit) & 1
    swapped = (axes[0] ^ axes[axis]) & below * (1 - is_set)
    axes[axis] = axes[axis] ^ swapped
    axes[0] = axes[0] ^ (swapped | below * is_set)


def _check_curve(permute: Sequence[int], mode: str) -> None:
    check_choice("mode", mode, ("z_order", "hilbert"))
    if sorted(permute) != [0, 1, 2]:
        raise ValueError(f"permute must be an order of 0, 1 and 2, got {permute!r}.")


def _planned(name: str, array: torch.Tensor, bits: int) -> PlanArray:
    values = TORCH.to_plan(array.long())
    if len(values) and not 0 <= int(values.min()) <= int(values.max()) < 2**bits:
        raise ValueError(
            f"{name} must be from 0 to {2**bits - 1}, got {int(values.min())} to "
            f"{int(values.max())}. The curve covers 1024 cells along each axis."
        )
    return TORCH.plan_ops(array).astype(values, "int32")
