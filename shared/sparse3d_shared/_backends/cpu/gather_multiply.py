"""The forward product. A task sums all taps of a block of output rows in a cached accumulator."""

import functools
from typing import Any, NamedTuple

import numpy as np

from ..._geometry.neighbours import NeighbourTable
from ..fused_product import Epilogue
from .arguments import (
    ComputeArray,
    ComputeScratch,
    Int32Array,
    Int64Array,
    Int64Scratch,
    Scratch,
    StoredArray,
)
from .epilogue import ACTIVATIONS, write_block
from .jobs import Job, claim_task, claim_worker, compiled, finish_task, unpack
from .packing import Packed
from .pairs import (
    LOOKAHEAD,
    SOURCE_MASK,
    TAPS_AT_ONCE,
    collect_pairs,
    list_bounds,
    pair_scratch,
    seal_lists,
)
from .panels import panel_edges
from .threads import Threads
from .tiles import multiply_rows, prefetch_sources
from .vectors import DTYPES, TILE_ROWS, copy_row

# Weights are used for this many input channels at a time, and these pairs pass through every panel
# before the next ones do. Both then stay in the L1 cache.
_DEPTH_BLOCK = 128
_PAIR_BLOCK = 3 * TILE_ROWS
_IN_ORDER = np.arange(_PAIR_BLOCK + LOOKAHEAD, dtype=np.int64)  # The sources of widened rows.
# A pair holds its target's place among the sums in 31 bits.
_MOST_SUMS = 1 << 30


class _Arguments(NamedTuple):
    feats: StoredArray
    joined: StoredArray  # The channels that follow those of `feats`, from `split` on.
    packed: ComputeArray
    table: Int32Array
    residual: StoredArray
    slope: ComputeArray
    out: StoredArray
    split: int
    activation: int
    edges: Int64Array
    sums: ComputeScratch  # A block of rows, one for the tiles' fillers and one for the residual.
    widened: ComputeScratch
    lists: Int64Scratch
    rows: int
    block: int
    groups: int
    group_out: int
    taps: int
    group_in: int


def tiled_gather_multiply(
    threads: Threads,
    precision: str,
    sources: tuple[np.ndarray, ...],
    packed: Packed,
    table: NeighbourTable,
    epilogue: Epilogue,
    block_rows: int,
    out: np.ndarray,
) -> None:
    """`sources` is one array, or two whose channels together make one group."""
    shape, dtype = packed.shape, packed.values.dtype
    workers = threads.count_for(table.target_count, table.taps, packed.values.size)
    tasks, layout = _layout(shape, dtype, table.target_count, block_rows, workers)
    arguments = _Arguments(
        feats=sources[0],
        joined=sources[-1],
        packed=packed.values,
        table=table.entries,
        residual=out[:0] if epilogue.residual is None else epilogue.residual,
        slope=np.array(epilogue.negative_slope, dtype),
        out=out,
        split=sources[0].shape[1] // shape[0],
        activation=ACTIVATIONS.index(epilogue.activation),
        **layout,
    )
    Job(compiled(_gather_multiply_kernel, precision), tasks, workers, arguments).run(threads)


@functools.lru_cache(1024)
def _layout(
    shape: tuple[int, ...], dtype: np.dtype, rows: int, block_rows: int, threads: int
) -> tuple[int, dict[str, Any]]:
    """The tasks, and the kernel's constant arguments."""
    groups, group_out, taps, group_in = shape
    edges = panel_edges(group_out, dtype)
    sum_pitch = groups * int(edges[-1])
    # Equal blocks, the same number for each thread.
    tasks = -(-rows // (min(block_rows, _MOST_SUMS // sum_pitch) * threads)) * threads
    block = -(-rows // tasks)
    layout = {
        "edges": edges,
        "sums": Scratch((block + 2) * sum_pitch, dtype),
        "widened": Scratch(_PAIR_BLOCK * _DEPTH_BLOCK, dtype),
        "lists": pair_scratch(block),
        "rows": rows,
        "block": block,
        "groups": groups,
        "group_out": group_out,
        "taps": taps,
        "group_in": group_in,
    }
    return -(-rows // block), layout


def _gather_multiply_kernel(precision: str) -> Any:
    stored, compute = DTYPES[precision]
    is_half = stored is not compute

    def kernel(job: Any) -> None:
        worker = claim_worker(job)
        if worker < 0:
            return
        args = unpack(job, _Arguments, (stored, compute), worker)
        packed, edges, sums, lists = args.packed, args.edges, args.sums, args.lists
        groups, taps, group_in = args.groups, args.taps, args.group_in
        widened, split, panels = args.widened, args.split, len(edges) - 1
        padded_out = edges[panels]
        sum_pitch = groups * padded_out
        spare = args.block * sum_pitch
        sums[spare:] = 0
        chunk = _PAIR_BLOCK if is_half or panels > 1 else args.block
        # A shallow tile is over before the next one's rows could arrive.
        ahead = TILE_ROWS * (1 if group_in > 32 else 3)

        task = claim_task(job)
        while task >= 0:
            first = task * args.block
            rows = min(args.block, args.rows - first)
            for row in range(rows):
                copy_row(sum_pitch, packed, len(packed) - sum_pitch, sums, row * sum_pitch)

            for matrix in range(taps * groups):
                tap, group = matrix // groups, matrix % groups
                if group == 0 and tap % TAPS_AT_ONCE == 0:
                    end_tap = min(tap + TAPS_AT_ONCE, taps)
                    collect_pairs(args.table, taps, tap, end_tap, first, rows, sum_pitch, lists)
                    seal_lists(lists, end_tap - tap, spare)
                first_pair, end = list_bounds(lists, tap % TAPS_AT_ONCE)
                level = 0
                while level < group_in:
                    if level < split:
                        feats, pitch, shift = args.feats, groups * split, group * split + level
                        depth = min(_DEPTH_BLOCK, split - level)
                    else:
                        feats, pitch, shift = args.joined, group_in - split, level - split
                        depth = min(_DEPTH_BLOCK, group_in - level)
                    for pair in range(first_pair, end, chunk):
                        pairs = min(chunk, end - pair)
                        if is_half:
                            for row in range(-(-pairs // TILE_ROWS) * TILE_ROWS):
                                if row % TILE_ROWS == 0:
                                    later = pair + row + 2 * TILE_ROWS
                                    prefetch_sources(depth, feats, lists, later, pitch, shift)
                                source = lists[np.uint64(pair + row)] & SOURCE_MASK
                                copy_row(depth, feats, source * pitch + shift, widened, row * depth)
                            left = widened, _IN_ORDER, 0, depth, 0, 0
                        else:
                            left = feats, lists, pair, pitch, shift, ahead
                        for panel in range(panels):
                            column, width = edges[panel], edges[panel + 1] - edges[panel]
                            multiply_rows(
                                pairs, width, depth, *left,
                                packed, (matrix * padded_out + column) * group_in + level * width,
                                sums, lists, pair, group * padded_out + column,
                            )  # fmt: skip
                    level += depth

            write_block(args, first, rows, padded_out)
            task = finish_task(job)

    return kernel
