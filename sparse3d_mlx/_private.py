"""Everything private to MLX that the library uses, so that a new release breaks one file."""

from mlx import nn


def set_frozen_keys(module: nn.Module, keys: set[str]) -> None:
    """Replace the set that `freeze` and `unfreeze` edit."""
    module._no_grad = keys


def negative_slope_of(module: nn.LeakyReLU) -> float:
    return module._negative_slope
