"""Mixed precision, loaders, process groups and the wrappers for several cards."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from .patching import Patch, Target, names_cuda, redirected_type, with_arguments


def _autocast() -> Patch:
    original = torch.autocast.__init__

    @functools.wraps(original)
    def __init__(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        is_cuda = names_cuda(device_type)
        kind = Target.device.type if is_cuda and Target.device.type != "meta" else device_type
        # CUDA's autocast widens sums, powers and norms. The CPU's does not, so they could overflow.
        # In float32 it still reconciles mixed operands. Recomputation enters it again as "cpu".
        if kind == "cpu" and (is_cuda or dtype == torch.float32):
            original(self, kind, torch.bfloat16, *args, **kwargs)
            self.fast_dtype = torch.float32
        else:
            original(self, kind, dtype, *args, **kwargs)

    return torch.autocast, "__init__", __init__


def _backend(name: Any) -> Any:
    if isinstance(name, str) and "nccl" in name.lower():
        return dist.Backend.default_device_backend_map.get(Target.device.type, "gloo")
    return name


def _not_cuda(device: Any) -> Any:
    return None if names_cuda(device) else device


def _device_ids(devices: Any) -> Any:
    if not devices or not names_cuda(devices[0]):
        return devices
    return None if Target.device.type == "cpu" else [Target.device]


def _moved(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.cuda()
    if type(value) is dict:
        return {key: _moved(each) for key, each in value.items()}
    return type(value)(map(_moved, value)) if type(value) in (list, tuple) else value


def _data_parallel() -> Iterator[Patch]:
    """As on one card: it moves the module and its inputs there."""
    initialise, original = nn.DataParallel.__init__, nn.DataParallel.forward
    signature = inspect.signature(initialise)

    @functools.wraps(initialise)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        settings = signature.bind(self, *args, **kwargs).arguments
        nn.Module.__init__(self)
        self.module = settings["module"].to("cuda")
        self.device_ids, self.dim = [], settings.get("dim", 0)

    @functools.wraps(original)
    def forward(self: Any, *inputs: Any, **kwargs: Any) -> Any:
        return original(self, *_moved(inputs), **_moved(kwargs))

    yield nn.DataParallel, "__init__", __init__
    yield nn.DataParallel, "forward", forward


def patches() -> Iterator[Patch]:
    yield _autocast()
    yield with_arguments(torch.amp.GradScaler, "__init__", device=redirected_type)
    for name in ("custom_fwd", "custom_bwd"):
        yield with_arguments(torch.amp, name, device_type=redirected_type)
    yield with_arguments(DataLoader, "__init__", pin_memory=lambda wanted: False)
    yield from _data_parallel()
    if dist.is_available():
        for name in ("init_process_group", "new_group"):
            yield with_arguments(dist, name, backend=_backend, device_id=_not_cuda)
        yield with_arguments(dist, "barrier", device_ids=lambda devices: None)
        parallel = nn.parallel.DistributedDataParallel
        yield with_arguments(parallel, "__init__", device_ids=_device_ids, output_device=_not_cuda)
