"""Euler steps along a flow model's velocity, from noise at t = 1 to a sample at t = 0."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from tqdm.auto import tqdm

from sparse3d_shared._core.checks import checked_int
from sparse3d_shared._tensors.varlen import feats_of, like

from .._arrays.framework import MLX
from .._tensors import MlxVarLenTensor

Flow = Callable[..., Any]


class MlxSamplerResult(dict[str, Any]):
    """A dict whose items are also attributes, as in `result.samples`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"This result has {', '.join(self)}; it has no {name}.")
        return self[name]


class MlxFlowEulerSampler:
    """Samples without guidance. `sigma_min` is the noise that the model leaves at t = 0."""

    def __init__(self, sigma_min: float) -> None:
        self.sigma_min = sigma_min

    def sample_once(
        self, model: Flow, x_t: Any, t: float, t_prev: float, cond: Any = None, **kwargs: Any
    ) -> MlxSamplerResult:
        """One evaluated step: `pred_x_prev` at time `t_prev`, and `pred_x_0`, the predicted end."""
        MLX.check_array("The noise", feats_of(x_t))
        MLX.check_floating("The noise", feats_of(x_t))
        t, t_prev = float(t), float(t_prev)
        velocity = self._velocity(model, x_t, t, cond, **kwargs)
        x = _widened(x_t)
        results = x - (t - t_prev) * velocity, self._end(x, t, velocity)
        step, end = (like(x_t, mx.stop_gradient(feats_of(r).astype(x_t.dtype))) for r in results)
        mx.eval(feats_of(step), feats_of(end))  # Or all steps would be one graph, run at the end.
        return MlxSamplerResult(pred_x_prev=step, pred_x_0=end)

    def sample(
        self,
        model: Flow,
        noise: Any,
        cond: Any = None,
        steps: int = 50,
        rescale_t: float = 1.0,
        verbose: bool = True,
        tqdm_desc: str = "Sampling",
        **kwargs: Any,
    ) -> MlxSamplerResult:
        """The `samples`, with each step's state in `pred_x_t` and predicted end in `pred_x_0`.

        Args:
            model: Called as `model(x, 1000 * t, cond, **kwargs)`, with (B,) times.
            noise: A sparse tensor, or an array with the batch first.
            cond: What the model is conditioned on.
            steps: How many steps to take.
            rescale_t: Above 1, more of the steps are near the noise.
            verbose: Whether to show a progress bar.
            tqdm_desc: The bar's label.
            **kwargs: For the model, such as `concat_cond`.
        """
        even = np.linspace(1, 0, checked_int("steps", steps) + 1)
        if not 0 < rescale_t < math.inf:
            raise ValueError(f"rescale_t must be positive and finite, got {rescale_t}.")
        # Round as TRELLIS.2 does: in its schedules, a time falls on a guidance interval's end.
        times = (rescale_t * even / (1 + (rescale_t - 1) * even)).tolist()
        x, states, ends = noise, [], []
        with tqdm(itertools.pairwise(times), tqdm_desc, steps, disable=not verbose) as bar:
            for t, t_prev in bar:
                step = self.sample_once(model, x, t, t_prev, cond, **kwargs)
                x = step.pred_x_prev
                states.append(x)
                ends.append(step.pred_x_0)
        return MlxSamplerResult(samples=x, pred_x_t=states, pred_x_0=ends)

    def _velocity(self, model: Flow, x: Any, t: float, cond: Any, **kwargs: Any) -> Any:
        """In float32 at least, since guidance magnifies a difference of two."""
        velocity = model(x, mx.full(x.shape[0], 1000 * t, mx.float32), cond, **kwargs)
        if feats_of(velocity).shape != feats_of(x).shape:
            raise ValueError(
                f"The noise must have the shape of the model's result, {feats_of(velocity).shape}; "
                f"got {feats_of(x).shape}. Pass any further channels as concat_cond."
            )
        mx.eval(feats_of(velocity))  # Or guidance would have two passes in memory at once.
        return _widened(velocity)

    def _end(self, x: Any, t: float, velocity: Any) -> Any:
        return (1 - self.sigma_min) * x - self._noise_level(t) * velocity

    def _noise_level(self, t: float) -> float:
        return self.sigma_min + (1 - self.sigma_min) * t


class _GuidedSampler(MlxFlowEulerSampler):
    def _velocity(  # type: ignore[override]
        self,
        model: Flow,
        x: Any,
        t: float,
        cond: Any,
        neg_cond: Any,
        guidance_strength: float,
        guidance_rescale: float = 0.0,
        **kwargs: Any,
    ) -> Any:
        if guidance_strength in (0, 1):
            return super()._velocity(model, x, t, cond if guidance_strength else neg_cond, **kwargs)
        positive = super()._velocity(model, x, t, cond, **kwargs)
        negative = super()._velocity(model, x, t, neg_cond, **kwargs)
        strength, rescale = float(guidance_strength), float(guidance_rescale)
        guided = strength * positive + (1 - strength) * negative
        if rescale <= 0:
            return guided
        x = _widened(x)
        end = self._end(x, t, guided)
        wanted, actual = _deviations(self._end(x, t, positive)), _deviations(end)
        end = end * (rescale * mx.where(actual > 0, wanted / actual, 1) + 1 - rescale)
        return ((1 - self.sigma_min) * x - end) / self._noise_level(t)


class MlxFlowEulerCfgSampler(_GuidedSampler):
    """Samples with classifier-free guidance at every step."""

    def sample(  # type: ignore[override]
        self,
        model: Flow,
        noise: Any,
        cond: Any,
        neg_cond: Any,
        steps: int = 50,
        rescale_t: float = 1.0,
        guidance_strength: float = 3.0,
        verbose: bool = True,
        **kwargs: Any,
    ) -> MlxSamplerResult:
        """`MlxFlowEulerGuidanceIntervalSampler.sample`, with no interval."""
        kwargs |= {"neg_cond": neg_cond, "guidance_strength": guidance_strength}
        return super().sample(model, noise, cond, steps, rescale_t, verbose, **kwargs)


class MlxFlowEulerGuidanceIntervalSampler(_GuidedSampler):
    """Samples with classifier-free guidance over part of the way, as TRELLIS.2's pipeline does."""

    def sample(  # type: ignore[override]
        self,
        model: Flow,
        noise: Any,
        cond: Any,
        neg_cond: Any,
        steps: int = 50,
        rescale_t: float = 1.0,
        guidance_strength: float = 3.0,
        guidance_interval: Sequence[float] = (0.0, 1.0),
        verbose: bool = True,
        **kwargs: Any,
    ) -> MlxSamplerResult:
        """`MlxFlowEulerSampler.sample`, guided while t is in the closed `guidance_interval`.

        There the velocity is g times that for `cond` plus 1 - g times that for `neg_cond`, with
        g = `guidance_strength`. The keyword `guidance_rescale`, from 0 to 1, then moves each
        sample's deviation that far back to what it is without guidance.
        """
        if len(guidance_interval) != 2 or not guidance_interval[0] <= guidance_interval[1]:
            raise ValueError(f"guidance_interval must be (low, high), got {guidance_interval!r}.")
        kwargs |= {"neg_cond": neg_cond, "guidance_strength": guidance_strength}
        kwargs |= {"guidance_interval": guidance_interval}
        return super().sample(model, noise, cond, steps, rescale_t, verbose, **kwargs)

    def _velocity(  # type: ignore[override]
        self, model: Flow, x: Any, t: float, cond: Any, guidance_interval: Any, **kwargs: Any
    ) -> Any:
        if not guidance_interval[0] <= t <= guidance_interval[1]:
            kwargs["guidance_strength"] = 1
        return super()._velocity(model, x, t, cond, **kwargs)


def _widened(x: Any) -> Any:
    return like(x, MLX.widened(feats_of(x)))


def _deviations(x: Any) -> mx.array:
    """Each sample's, over all its sites and channels, in a shape that broadcasts against `x`."""
    axes = tuple(range(1, x.ndim))
    if isinstance(x, MlxVarLenTensor):
        return x.std(axes, keepdim=True)
    return MLX.widest(x).std(axes, keepdims=True).astype(x.dtype)
