"""flash_attn's options, and attention under them among sequences of one length."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ..._arrays.framework import TORCH, without_cudnn

# Queries go in blocks, so that no mask or table of scores has many more entries than this.
_BLOCK_ENTRIES = 1 << 24


@dataclass(frozen=True)
class Scoring:
    """`before` and `after` are how far from its own place a query sees; None is without limit."""

    dropout: float
    scale: float | None
    before: int | None
    after: int | None
    softcap: float
    slopes: Tensor | None

    @classmethod
    def of(
        cls,
        dropout_p: float,
        softmax_scale: float | None,
        causal: bool,
        window_size: Sequence[int],
        softcap: float,
        alibi_slopes: Tensor | None,
        return_attn_probs: bool,
    ) -> "Scoring":
        if return_attn_probs:
            raise NotImplementedError(
                "sparse3d's flash_attn does not return probabilities; leave out return_attn_probs."
            )
        if not 0 <= dropout_p < 1:
            raise ValueError(f"dropout_p must be at least 0 and under 1, got {dropout_p}.")
        before, after = (None if reach < 0 else int(reach) for reach in window_size)
        scale = None if softmax_scale is None else float(softmax_scale)
        return cls(dropout_p, scale, before, 0 if causal else after, max(softcap, 0), alibi_slopes)

    @property
    def is_positional(self) -> bool:
        return self.before is not None or self.after is not None or self.slopes is not None

    def is_plain(self, depth: int) -> bool:
        """Whether this is `softmax(q k^T / sqrt(D)) v` and no more."""
        has_usual_scale = self.scale is None or math.isclose(self.scale, depth**-0.5, rel_tol=1e-12)
        return has_usual_scale and not (self.is_positional or self.dropout or self.softcap)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None) -> Tensor:
        """Takes (B, H, L, D), with at least one query and one key, and (B, H) slopes."""
        queries, keys = q.shape[2], k.shape[2]
        # Only CUDA's fused kernels have dropout.
        is_fused = not self.softcap and (q.is_cuda or not self.dropout)
        if is_fused and not self.is_positional:
            return self._fused(q, k, v, None)
        # Places count from the end, so the last query stands at the last key.
        shift, blocks = keys - queries, []
        blind = 0 if self.after is None else min(max(-shift - self.after, 0), queries)
        planes = 1 if is_fused and slopes is None else q.shape[0] * q.shape[1]
        step = max(_BLOCK_ENTRIES // (planes * keys), 1)
        for start in range(blind, queries, step):
            stop = min(start + step, queries)
            first = 0 if self.before is None else max(start + shift - self.before, 0)
            last = keys if self.after is None else min(stop + shift + self.after, keys)
            places = torch.arange(start + shift, stop + shift, device=q.device)
            bias = self._bias(
                torch.arange(first, last, device=q.device) - places[:, None], slopes, q
            )
            operands = q[:, :, start:stop], k[:, :, first:last], v[:, :, first:last], bias
            blocks.append(self._fused(*operands) if is_fused else self._unfused(*operands))
        return functional.pad(torch.cat(blocks, 2), (0, 0, blind, 0))

    def _bias(self, ahead: Tensor, slopes: Tensor | None, q: Tensor) -> Tensor:
        """What to add to the score of a key that is this far `ahead` of its query."""
        bias = q.new_zeros(ahead.shape)
        if slopes is not None:
            bias = -slopes.to(q)[:, :, None, None] * ahead.abs()
        if self.before is not None:
            bias = bias.masked_fill(ahead < -self.before, -math.inf)
        if self.after is not None:
            bias = bias.masked_fill(ahead > self.after, -math.inf)
        return bias

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        if q.is_mps:  # PyTorch 2.8 to 2.11 silently misread transposed heads there.
            q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        with without_cudnn() if q.is_cuda else contextlib.nullcontext():
            return functional.scaled_dot_product_attention(
                q, k, v, bias, self.dropout, scale=self.scale
            )

    def _unfused(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        """The backward pass scores each block again, so that training keeps no table of scores."""
        is_training = torch.is_grad_enabled() and any(each.requires_grad for each in (q, k, v))
        # On other devices, `checkpoint` may not draw the same dropout twice.
        if is_training and (q.is_cpu or q.is_cuda or not self.dropout):
            return checkpoint(self._stepwise, q, k, v, bias, use_reentrant=False)
        return self._stepwise(q, k, v, bias)

    def _stepwise(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        scale = q.shape[3] ** -0.5 if self.scale is None else self.scale
        scores = TORCH.widened(q) @ TORCH.widened(k).mT * scale
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        weights = functional.dropout((scores + bias).softmax(-1), self.dropout)
        return (weights @ TORCH.widened(v)).to(q.dtype)
