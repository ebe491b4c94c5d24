"""What `FlopCounterMode` is told of a product: the same on every backend."""

import contextlib
from collections.abc import Iterator

import torch

from sparse3d_shared._geometry.neighbours import NeighbourTable

from .._private import flop_counters, replacing_flops


@contextlib.contextmanager
def counted(operator: str, table: NeighbourTable, weights_per_tap: int) -> Iterator[None]:
    """Count a multiplication and an addition for each weight and each neighbour that exists.

    The matrix products that a backend runs inside are left out, since they include its padding.
    """
    with contextlib.ExitStack() as stack:
        for counter in flop_counters():
            pairs = table.cache.get_or_build("pair count", lambda: len(table.pairs()[0]))
            key = getattr(torch.ops.sparse3d, operator)
            stack.enter_context(replacing_flops(counter, key, 2 * pairs * weights_per_tap))
        yield


def counted_product(
    table: NeighbourTable, weight: torch.Tensor
) -> contextlib.AbstractContextManager[None]:
    """`counted`, for gather-multiply with a (G, C_out / G, K, C_in / G) weight."""
    return counted("gather_multiply", table, weight.numel() // weight.shape[2])
