"""The `triton` backend: its checks on first use, and its way back to `portable`.

Importing this module loads Triton.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from sparse3d_shared._backends.choice import (
    Backend,
    BackendBroken,
    forced_backend,
    refusal,
    warn_broken,
)
from sparse3d_shared._backends.first_run import (
    fusion_fault,
    product_fault,
    reduction_fault,
    require_no_fault,
)
from sparse3d_shared._backends.fused_product import Epilogue, FrozenWeight, apply_epilogue, joined
from sparse3d_shared._backends.row_reduce import reduce_rows_portable
from sparse3d_shared._backends.tuning import Setting, Tuning
from sparse3d_shared._core.plan_ops import PlanArray
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.keys import SiteIndex
from sparse3d_shared._geometry.neighbours import NeighbourTable
from sparse3d_shared._geometry.row_maps import RowMap

from .._arrays.framework import TORCH
from .._triton import neighbour_search, precompiling, products, row_reduce
from .._triton.epilogue import finish
from .._triton.tile_tuning import tuning_of
from .portable import PORTABLE, wide_product

_reduce_rows_portable = functools.partial(reduce_rows_portable, TORCH)


class _Triton:
    """Kernels compile per layer shape, so one can fail after the first run; `on_fault` is told."""

    name = "triton"

    def __init__(self, on_fault: Callable[[BackendBroken], None]) -> None:
        self._on_fault = on_fault

    def search(self, sources: SiteIndex, targets: SiteIndex, geometry: KernelGeometry) -> PlanArray:
        entries = self._attempt(
            neighbour_search.search, PORTABLE.search, sources, targets, geometry
        )
        return sources.ops.adopt(entries)

    def gather_multiply(
        self,
        feats: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        table: NeighbourTable,
        mirrored: bool,
    ) -> torch.Tensor:
        if _is_pointwise(table, weight.shape[0]):
            return torch.nn.functional.linear(feats, weight[0, :, 0], bias)
        operands = feats, weight, bias, table, mirrored
        return self._run(products.gather_multiply, PORTABLE.gather_multiply, feats, *operands)

    def fused_multiply(
        self,
        sources: tuple[torch.Tensor, ...],
        frozen: FrozenWeight,
        table: NeighbourTable,
        mirrored: bool,
        epilogue: Epilogue,
    ) -> torch.Tensor:
        like = sources[0]
        if like.dtype != torch.float64 and not (like.dtype == torch.bfloat16 and like.is_cpu):
            try:
                # Checked apart, so that training never compiles it.
                require_no_fault(_fusion_fault, like.device, like.dtype)
                return _fused_multiply(sources, frozen, table, mirrored, epilogue)
            except BackendBroken as reason:
                self._on_fault(reason)
        operands = joined(TORCH, sources), frozen.weight, frozen.bias, table, mirrored
        return apply_epilogue(TORCH, self.gather_multiply(*operands), epilogue)

    def weight_gradient(
        self,
        target_feats: torch.Tensor,
        source_feats: torch.Tensor,
        table: NeighbourTable,
        groups: int,
    ) -> torch.Tensor:
        if _is_pointwise(table, groups):
            return wide_product(target_feats.T, source_feats)[None, :, None].to(source_feats.dtype)
        operands = target_feats, source_feats, table, groups
        return self._run(
            products.weight_gradient, PORTABLE.weight_gradient, source_feats, *operands
        )

    def reduce_rows(
        self, op: str, rows: RowMap, feats: torch.Tensor, *sides: torch.Tensor
    ) -> torch.Tensor:
        if not feats.shape[1] or rows.exceeds(row_reduce.MOST_ENTRIES):
            return _reduce_rows_portable(op, rows, feats, *sides)
        return self._run(
            _checked_reduce_rows, _reduce_rows_portable, feats, op, rows, feats, *sides
        )

    def tuning(self, like: torch.Tensor) -> Tuning:
        return tuning_of(like.device)

    def compile_ahead(self, like: torch.Tensor, settings: Sequence[Setting]) -> Iterable[None]:
        return precompiling.compile_all(like.device, settings) if like.is_cuda else ()

    def _run(
        self,
        fast: Callable[..., torch.Tensor],
        portable: Callable[..., torch.Tensor],
        like: torch.Tensor,
        *operands: Any,
    ) -> torch.Tensor:
        dtype = like.dtype
        if dtype == torch.float64:  # The kernels sum in float32.
            return portable(*operands)
        if dtype == torch.bfloat16 and like.is_cpu:  # The interpreter gets it wrong.
            widened = (each.float() if torch.is_tensor(each) else each for each in operands)
            return self._attempt(fast, portable, *widened).to(dtype)
        return self._attempt(fast, portable, *operands)

    def _attempt(
        self, fast: Callable[..., Any], portable: Callable[..., Any], *operands: Any
    ) -> Any:
        try:
            return fast(*operands)
        except BackendBroken as reason:
            self._on_fault(reason)
        return portable(*operands)


def _is_pointwise(table: NeighbourTable, groups: int) -> bool:
    """Whether each row reads itself alone, which makes the layer a plain matrix product."""
    return table.taps == 1 and table.symmetric and groups == 1


def _fused_multiply(
    sources: tuple[torch.Tensor, ...],
    frozen: FrozenWeight,
    table: NeighbourTable,
    mirrored: bool,
    epilogue: Epilogue,
) -> torch.Tensor:
    if not _is_pointwise(table, frozen.weight.shape[0]):
        return products.fused_multiply(sources, frozen, table, mirrored, epilogue)
    out = torch.nn.functional.linear(joined(TORCH, sources), frozen.weight[0, :, 0], frozen.bias)
    is_done = epilogue.residual is None and epilogue.activation == "identity"
    return out if is_done else finish(out[None], out, epilogue)


def _pass_on(reason: BackendBroken) -> None:
    raise reason


def _refuse(reason: BackendBroken) -> None:
    raise refusal(_Triton.name, reason) from reason


# Separate objects, because a backward pass runs on a thread that cannot see `use_backend`.
_ON_TRIAL, _FORCED = _Triton(_pass_on), _Triton(_refuse)
_CHOSEN = _Triton(functools.partial(warn_broken, _Triton.name))


def checked_backend(feats: torch.Tensor) -> Backend:
    require_no_fault(_product_fault, feats.device, feats.dtype)
    return _CHOSEN if forced_backend() is None else _FORCED


def _product_fault(device: torch.device, dtype: torch.dtype) -> str | None:
    with torch.autocast(device.type, enabled=False):
        return product_fault(TORCH, _ON_TRIAL, PORTABLE, torch.empty(0, dtype=dtype, device=device))


def _fusion_fault(device: torch.device, dtype: torch.dtype) -> str | None:
    like = torch.empty(0, dtype=dtype, device=device)
    with torch.autocast(device.type, enabled=False):
        return fusion_fault(TORCH, _fused_multiply, PORTABLE, like)


def _checked_reduce_rows(
    op: str, rows: RowMap, feats: torch.Tensor, *sides: torch.Tensor
) -> torch.Tensor:
    # Checked apart from the products, so that a network with no pooling never compiles it.
    require_no_fault(_reduction_fault, feats.device, feats.dtype)
    return row_reduce.reduce_rows(op, rows, feats, *sides)


def _reduction_fault(device: torch.device, dtype: torch.dtype) -> str | None:
    like = torch.empty(0, dtype=dtype, device=device)
    return reduction_fault(TORCH, row_reduce.reduce_rows, like)
