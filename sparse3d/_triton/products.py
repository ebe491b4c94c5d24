"""Launching the two products: their operands' layout, and how far to split the sum."""

import functools
from collections.abc import Callable, Hashable

import torch

from sparse3d_shared._backends.fused_product import Epilogue, FrozenWeight
from sparse3d_shared._geometry.neighbours import NeighbourTable

from . import matrix_kernels, narrow_kernels
from .cards import Card
from .epilogue import finish
from .launch import ceil_div, launch
from .pieces import add_partials, cut_into
from .recipes import Recipe, gather_recipe, weight_recipe
from .schedules import entries_of, pairs_of, tiles_of
from .tile_tuning import tuning_of

_NO_EPILOGUE = Epilogue()


def gather_multiply(
    feats: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    table: NeighbourTable,
    mirrored: bool,
) -> torch.Tensor:
    recipe = _recipe(gather_recipe, feats, weight.shape, weight.is_contiguous(), 0)
    packed = _packed(recipe.layout, weight, bias)
    return _gather(recipe, feats, None, *packed, table, mirrored, _NO_EPILOGUE)


def fused_multiply(
    sources: tuple[torch.Tensor, ...],
    frozen: FrozenWeight,
    table: NeighbourTable,
    mirrored: bool,
    epilogue: Epilogue,
) -> torch.Tensor:
    weight, feats = frozen.weight, sources[0]
    seam = feats.shape[1] if len(sources) == 2 else 0
    recipe = _recipe(gather_recipe, feats, weight.shape, weight.is_contiguous(), seam)
    later = sources[1].contiguous() if recipe.has_seam else None
    if len(sources) > 1 and later is None:
        feats = torch.cat(sources, 1)
    packed, bias = frozen.cache.get_or_build(
        ("triton", recipe.layout), lambda: _packed(recipe.layout, weight, frozen.bias)
    )
    return _gather(recipe, feats, later, packed, bias, table, mirrored, epilogue)


def _gather(
    recipe: Recipe,
    feats: torch.Tensor,
    later_feats: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    table: NeighbourTable,
    mirrored: bool,
    epilogue: Epilogue,
) -> torch.Tensor:
    count, device, feats = table.target_count, feats.device, feats.contiguous()
    out = feats.new_empty((count, recipe.width))
    if count == 0:
        return out
    residual, activation, slope = epilogue
    residual = None if residual is None else residual.contiguous()
    programs, sizes = -(-count // recipe.rows) * recipe.blocks, (count, table.taps, int(mirrored))
    arguments: tuple[object, ...]
    if recipe.layout == "narrow":
        kernel, splits = narrow_kernels.gather_multiply, 1
        arguments = feats, weight, bias, residual, out, entries_of(table, device), *sizes
    else:
        kernel = matrix_kernels.gather_multiply
        splits = max(1, min(recipe.crowd // programs, recipe.most_splits))
        partials = _no_partials(device) if splits == 1 else _partials(splits, out.shape, device)
        feats = _rounded_to_tf32(feats) if recipe.layout == "tf32" else feats
        tiles = tiles_of(table, recipe.rows, device)
        arguments = (
            feats,
            later_feats,
            weight,
            bias,
            residual,
            out,
            partials,
            *tiles,
            *sizes,
            splits,
        )
    constants = recipe.constants
    launch(kernel, programs * splits, *arguments, **constants, SLOPE=slope, ACTIVATION=activation)
    if splits == 1:
        return out
    if epilogue is _NO_EPILOGUE:
        return out.copy_(partials.sum(0))
    return finish(partials, out, epilogue)


def weight_gradient(
    target_feats: torch.Tensor, source_feats: torch.Tensor, table: NeighbourTable, groups: int
) -> torch.Tensor:
    outs, ins, taps = target_feats.shape[1] // groups, source_feats.shape[1] // groups, table.taps
    out = source_feats.new_empty((groups, outs, taps, ins))
    if table.target_count == 0 or table.source_count == 0:
        return out.zero_()
    recipe, pairs = _recipe(weight_recipe, out, out.shape), pairs_of(table, out.device)
    feats = [target_feats.contiguous(), source_feats.contiguous()]
    if recipe.layout == "tf32":
        feats = [_rounded_to_tf32(each) for each in feats]
    cut = cut_into(pairs.runs, recipe.crowd // recipe.blocks)
    partials = _partials(cut.partials, (groups * outs, ins), out.device)
    launch(
        (narrow_kernels if recipe.layout == "narrow" else matrix_kernels).weight_gradient,
        cut.turns * taps * recipe.blocks,
        *(*feats, out, partials, pairs.targets, pairs.sources, pairs.starts, pairs.pitch),
        *(taps, cut.runs, cut.turns),
        **recipe.constants,
    )
    add_partials(partials, out, pairs, cut)
    return out


def _recipe(build: Callable[..., Recipe], like: torch.Tensor, *layer: Hashable) -> Recipe:
    tuning = tuning_of(like.device)
    precision = _float32_precision(tuning.card) if like.dtype == torch.float32 else "half"
    key = (build, precision, layer)
    if (recipe := tuning.cache.get(key)) is None:
        recipe = tuning.cache[key] = build(tuning, precision, *layer)
    return recipe


def _packed(
    layout: str, weight: torch.Tensor, bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if layout == "narrow":
        weight = weight.permute(2, 3, 0, 1)
    weight = (weight.swapaxes(1, 3) if layout == "swapped" else weight).contiguous()
    weight = _rounded_to_tf32(weight) if layout == "tf32" else weight
    return weight, None if bias is None else bias.contiguous()


def _float32_precision(card: Card) -> str:
    # From PyTorch 2.9 on, the older switch raises if the newer one has been set.
    matmul = torch.backends.cuda.matmul
    chosen = getattr(matmul, "fp32_precision", None)
    allowed = matmul.allow_tf32 if chosen is None else chosen == "tf32"
    return "tf32" if allowed and card.has_tf32 else "float32"


def _rounded_to_tf32(values: torch.Tensor) -> torch.Tensor:
    out, count = values.new_empty(values.shape), values.numel()
    launch(matrix_kernels.round_to_tf32, ceil_div(count, 1024), values, out, count, BLOCK=1024)
    return out


def _partials(count: int, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    if count == 0:
        return _no_partials(device)
    return torch.empty((count, *shape), dtype=torch.float32, device=device)


@functools.cache
def _no_partials(device: torch.device) -> torch.Tensor:
    """Even an empty allocation costs a small layer some percent of its time."""
    return torch.empty(0, dtype=torch.float32, device=device)
