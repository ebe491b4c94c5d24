"""MLX's call convention for the modules that the shared layer defines."""

from typing import Any

from mlx import nn


class Forwarding(nn.Module):
    """A module whose call is the `forward` of its shared base."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)
