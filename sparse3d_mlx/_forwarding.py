"""MLX's call convention for the modules that the shared layer defines."""

from typing import TYPE_CHECKING, Any

from mlx import nn

from sparse3d_shared._layers.layer import Forward, HasForward, SparseLayer


class Forwarding(nn.Module, SparseLayer):
    """A module whose call is the `forward` of its shared base."""

    if TYPE_CHECKING:

        @property
        def __call__(self: HasForward[Forward]) -> Forward: ...  # type: ignore[override]

    else:

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return self.forward(*args, **kwargs)
