"""Long sums in narrow float32 products on a CPU.

A BLAS adds a product's terms in blocks. On AMD's processors, MKL adds them in one chain if the
result has few rows or columns, and the error then grows with their number.
"""

import torch

NARROW = 16  # Chains were seen under 12 columns, and under 4 rows for each thread.
RUN = 512


def runs_and_rest(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """(..., N, C) as whole runs of shape (..., N // RUN, RUN, C), and the rows left over."""
    count, left = divmod(rows.shape[-2], RUN)
    whole, rest = rows.split([count * RUN, left], -2)
    return whole.unflatten(-2, (count, RUN)), rest


def attend_in_blocks(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor:
    """PyTorch's fused attention, padded so that none of its products is both long and narrow."""
    attend, pad = torch.nn.functional.scaled_dot_product_attention, torch.nn.functional.pad
    queries, keys, depth, value_depth = q.shape[2], k.shape[2], q.shape[3], v.shape[3]
    if q.dtype != torch.float32 or max(queries, keys) <= RUN or depth == 0:
        return attend(q, k, v, mask)
    extra_depth = max(NARROW - min(depth, value_depth), 0)
    extra_queries = _extra_rows(queries)
    extra_keys = _extra_rows(keys) if k.requires_grad or v.requires_grad else 0
    if not (extra_depth or extra_queries or extra_keys):
        return attend(q, k, v, mask)
    if extra_keys:
        mask = pad(k.new_ones(1, 1, 1, keys).bool() if mask is None else mask, (0, extra_keys))
    q = pad(q, (0, extra_depth, 0, extra_queries))
    k, v = (pad(each, (0, extra_depth, 0, extra_keys)) for each in (k, v))
    return attend(q, k, v, mask, scale=depth**-0.5)[:, :, :queries, :value_depth]


def _extra_rows(count: int) -> int:
    """The kernel cuts rows into multiples of 32, and its last block must have four at least."""
    return -count % 4 if count % 32 < 4 else 0
