"""The activations that spconv fuses into a convolution for inference."""

import enum
from typing import Any

import torch


class Activation(enum.Enum):
    """`cumm.tensorview.gemm.Activation`. The real one's members serve too."""

    None_ = 0
    ReLU = 1
    Sigmoid = 2
    LeakyReLU = 3


class StoredActivation:
    """A member of the real class, as a pickle rebuilds it."""

    def __setstate__(self, value: int) -> None:
        self.name = Activation(value).name


def checked_activation(act_type: Any) -> Activation:
    name = getattr(act_type, "name", "")
    if name not in Activation.__members__:
        raise TypeError(f"act_type must be a cumm.tensorview.gemm.Activation, got {act_type!r}.")
    return Activation[name]


def activated(features: torch.Tensor, activation: Activation, alpha: float) -> torch.Tensor:
    if activation is Activation.ReLU:
        return features.relu()
    if activation is Activation.Sigmoid:
        return features.sigmoid()
    if activation is Activation.LeakyReLU:
        return torch.nn.functional.leaky_relu(features, alpha)
    return features
