"""A linear layer whose weight gradient is summed in blocks, however few its channels."""

import torch
from torch import nn

from sparse3d_shared._core.naming import publish

from ._arrays.framework import TORCH
from ._arrays.narrow import NARROW, RUN, runs_and_rest
from ._autograd.products import is_autocasting


class Linear(nn.Linear):
    """`nn.Linear`, with the weight gradient of a narrow layer summed in blocks on a CPU."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        is_narrow = min(self.in_features, self.out_features) < NARROW
        if is_narrow and input.is_cpu and torch.is_grad_enabled():
            if 1 in self.weight.shape:
                return self._with_one_channel(input)
            if self.weight.requires_grad and _can_take_runs(input):
                return self._in_runs(input)
        return super().forward(input)

    def _with_one_channel(self, feats: torch.Tensor) -> torch.Tensor:
        """PyTorch would sum these gradients in one chain for each thread."""
        if is_autocasting(feats.device):
            out = nn.functional.linear(feats, self.weight)
        else:
            rows = TORCH.widened(feats)[..., None, :]
            out = (rows * TORCH.shared(self.weight, rows)).sum(-1)
        if self.bias is not None:
            out = out + TORCH.shared(self.bias.to(out.dtype), out)
        return out if is_autocasting(feats.device) else out.to(feats.dtype)

    def _in_runs(self, feats: torch.Tensor) -> torch.Tensor:
        """Each run of rows has a view of the weight, and autograd sums their gradients."""
        runs, rest = runs_and_rest(feats.flatten(0, -2))
        matrices = self.weight.T.expand(len(runs), -1, -1)
        out = runs.bmm(matrices) if self.bias is None else self.bias.baddbmm(runs, matrices)
        out = torch.cat([out.flatten(0, 1), super().forward(rest)])
        return out.view(*feats.shape[:-1], -1)


def _can_take_runs(feats: torch.Tensor) -> bool:
    # A graph would be tied to this number of rows.
    if TORCH.is_tracing() or TORCH.is_recording() or is_autocasting(feats.device):
        return False
    return feats.dtype == torch.float32 and feats.shape[:-1].numel() > 2 * RUN


def plain_linear(in_features: int, out_features: int, bias: bool = True) -> nn.Linear:
    """PyTorch's own class wherever it will do, since tools that swap layers look for that."""
    kind = Linear if min(in_features, out_features) < NARROW else nn.Linear
    return kind(in_features, out_features, bias)


publish("sparse3d.inner", {"Linear": Linear})
