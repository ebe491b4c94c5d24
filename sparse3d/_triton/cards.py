"""What the kernels need to know about a GPU, and which ones they may be compiled for."""

import functools
from dataclasses import dataclass

import torch

from sparse3d_shared._backends.choice import BackendBroken


@dataclass(frozen=True)
class Card:
    architecture: str  # Such as "sm_90" or "gfx942".
    processors: int

    def __post_init__(self) -> None:
        if self.is_nvidia:
            supported = int(self.architecture.removeprefix("sm_")) >= 80
        else:
            supported = self.architecture.startswith(("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"))
        if not supported:
            raise BackendBroken(
                f"the GPU is {self.architecture}, and the kernels need NVIDIA sm_80, AMD gfx90a, "
                "AMD gfx1100 or later"
            )

    @property
    def is_nvidia(self) -> bool:
        return self.architecture.startswith("sm_")

    @property
    def has_tf32(self) -> bool:
        return self.is_nvidia or self.architecture == "gfx942"


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type == "cpu":  # The interpreter. With few processors, small cases split or do not.
        return Card("sm_80", 4)
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Card(properties.gcnArchName.partition(":")[0], properties.multi_processor_count)
    return Card(f"sm_{properties.major}{properties.minor}", properties.multi_processor_count)
