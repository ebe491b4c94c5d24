"""Running a model over a scene in pieces."""

import io
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from sparse3d_shared._core.checks import Size
from sparse3d_shared._tiling import applying
from sparse3d_shared._tiling.runner import Runner

from ._interop.row_mixing import RowMixing
from ._private import without_compilation
from ._tensors import SparseTensor

Result = TypeVar("Result")


def apply_in_tiles(
    model: Callable[[SparseTensor], Result],
    x: SparseTensor,
    max_voxels: int,
    *,
    halo: Size | None = None,
    progress: bool = False,
    distributed: "bool | torch.distributed.ProcessGroup" = True,
) -> Result:
    """What `model(x)` gives, from pieces of the scene that each fit in memory.

    The halo of context around each piece is worked out from the layers that the model runs. A model
    that looks at a whole sample, as global pooling, group norm and full attention do, is refused by
    the layer's name. No gradient is kept, and a compiled model runs uncompiled.

    Args:
        model: A module in eval mode, or a function of one tensor. It returns sparse tensors, or
            arrays with a row for each input voxel, alone or in dicts, lists and tuples.
        x: The scene, of any number of samples.
        max_voxels: The most input voxels of any call of the model, halo included.
        halo: Voxels of context on each side, as an int or one for each axis. With it no model is
            refused, and the result is an approximation unless the halo covers what the model reads.
        progress: Whether to show a bar.
        distributed: Whether the ranks of `torch.distributed`, if it is initialised, share the
            pieces; or the process group that does. Each must pass the same arguments, and gets the
            whole result.
    """
    SparseTensor._check_instance("x", x)
    ranks = None
    if distributed and torch.distributed.is_available() and torch.distributed.is_initialized():
        ranks = _Ranks(None if distributed is True else distributed, x.device)
    with torch.no_grad(), without_compilation():
        return applying.apply_in_tiles(x, _Runner(model), max_voxels, halo, progress, ranks)


class _Runner(Runner):
    module_type = nn.Module
    entry = "forward"

    def __init__(self, model: Callable[[Any], Any]) -> None:
        super().__init__(model)
        self._row_mixing = RowMixing()

    def __call__(self, x: Any, is_row_count: Callable[[int], bool] | None = None) -> Any:
        if is_row_count is None:
            return self.model(x)
        self._row_mixing.is_row_count = is_row_count
        with self._row_mixing:
            return self.model(x)

    def rounds_coarsely(self) -> bool:
        is_autocasting = any(map(torch.is_autocast_enabled, ("cpu", "cuda", "mps")))
        try:
            return is_autocasting or torch.get_float32_matmul_precision() != "highest"
        except RuntimeError:  # From PyTorch 2.9 on, once a backend's own switch has been set.
            return True


class _Ranks:
    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._device = group, device
        self.rank = torch.distributed.get_rank(group)
        self.count = torch.distributed.get_world_size(group)

    def gather(self, value: Any) -> list[Any]:
        buffer = io.BytesIO()
        torch.save(value, buffer, pickle_protocol=pickle.HIGHEST_PROTOCOL)
        gathered: list[Any] = [None] * self.count
        torch.distributed.all_gather_object(gathered, buffer.getvalue(), self._group)
        # Plain pickles would put each tensor on its sender's GPU.
        return [
            torch.load(io.BytesIO(each), self._to_own_device, weights_only=False)
            for each in gathered
        ]

    def _to_own_device(self, storage: Any, location: str) -> Any:
        if location == "cpu":
            return storage
        kind = torch.device(location).type
        device = self._device if kind == self._device.type else kind
        return torch.serialization.default_restore_location(storage, str(device))
