"""`torch.cuda`'s functions, streams and events, for a program whose CUDA is another device."""

import contextlib
import functools
import os
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from .patching import Method, Patch, Target, built_by

# These load kernels and compilers by what `torch.cuda` says, so they always hear the truth.
_NOT_DECEIVED = frozenset(
    {"torch", "triton", "sparse3d", "bitsandbytes", "deepspeed", "open3d", "torchao", "xformers"}
)
# New enough that a program does not fall back on old cards' workarounds.
_CAPABILITY = 8, 0


def _wants_truth(depth: int) -> bool:
    """Whether the code so many frames above the caller should get PyTorch's own answer."""
    if not Target.is_active:
        return True
    if torch.compiler.is_dynamo_compiling():
        return False
    module = sys._getframe(depth + 1).f_globals.get("__name__", "")
    return module.partition(".")[0] in _NOT_DECEIVED


def _device_count() -> int:
    """One for each rank, since programs divide by it and compare it with their number of ranks."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").count(",") + 1
    return max(listed, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _ask_target(name: str, otherwise: Any = None) -> Any:
    """The result of the target's own function of this name, such as `torch.mps.synchronize`."""
    function = getattr(getattr(torch, Target.device.type, None), name, None)
    return otherwise if function is None else function()


def _random() -> Any:
    """The module that holds the target's default generator."""
    kind = Target.device.type
    return torch if kind in ("cpu", "meta") else getattr(torch, kind)


def _manual_seed(seed: int) -> None:
    (torch.default_generator if _random() is torch else _random()).manual_seed(int(seed))


def _seed() -> None:
    (torch.default_generator if _random() is torch else _random()).seed()


def _set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    if new_state.shape == _random().get_rng_state().shape:
        _random().set_rng_state(new_state)
    else:  # As from a checkpoint that a GPU wrote.
        message = f"This random state is not one of {Target.device}, so it was not restored."
        warnings.warn(message, stacklevel=2)


def _set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for state in new_states:
        _set_rng_state(state)


def _total_memory() -> int:
    if Target.device.type == "xpu":
        return torch.xpu.get_device_properties(Target.device).total_memory
    if sys.platform == "win32":
        raise NotImplementedError("redirect_cuda does not know the size of memory on Windows.")
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _allocated(name: str) -> Callable[..., int]:
    return lambda device=None: _ask_target(name, None) or _ask_target("current_allocated_memory", 0)


def _properties(device: Any = None) -> SimpleNamespace:
    return SimpleNamespace(
        name=str(Target.device),
        major=_CAPABILITY[0],
        minor=_CAPABILITY[1],
        total_memory=_total_memory(),
        multi_processor_count=os.cpu_count(),
    )


def _set_device(device: Any) -> None:
    index = torch.device(device).index if isinstance(device, str | torch.device) else int(device)
    if index is not None and index >= 0:
        Target.card = index


class _GetDevice(Method):
    """Programs write its result into `torch.device("cuda", ...)`, which refuses the CPU's -1."""

    def __call__(self, tensor: Any, /) -> int:
        if _wants_truth(1) or tensor.device.type != Target.device.type:
            return self.original(tensor)
        return Target.card


class _Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        _ask_target("synchronize")
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return (end_event._seconds - self._seconds) * 1e3

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def wait(self, stream: Any = None) -> None:
        pass


class _Stream(contextlib.nullcontext):
    """All work goes to the target's one queue, in order, so no stream has to wait for another."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)
        self.device = Target.device

    def synchronize(self) -> None:
        _ask_target("synchronize")

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event

    def query(self) -> bool:
        self.synchronize()
        return True

    def wait_event(self, event: _Event) -> None:
        pass

    def wait_stream(self, stream: "_Stream") -> None:
        pass


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _no_context(*args: Any, **kwargs: Any) -> contextlib.nullcontext:
    return contextlib.nullcontext()


_MEMORY = """
    memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached
    max_memory_cached
"""
_IDLE = """
    init ipc_collect reset_accumulated_memory_stats reset_max_memory_allocated
    reset_max_memory_cached set_per_process_memory_fraction set_stream
"""
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "is_available": lambda: True,
    "device_count": _device_count,
    "current_device": lambda: Target.card,
    "set_device": _set_device,
    "get_device_name": lambda device=None: str(Target.device),
    "get_device_capability": lambda device=None: _CAPABILITY,
    "get_device_properties": _properties,
    "is_bf16_supported": lambda including_emulation=True: True,
    "is_current_stream_capturing": lambda: False,
    "synchronize": lambda device=None: _ask_target("synchronize"),
    "empty_cache": lambda: _ask_target("empty_cache"),
    "reset_peak_memory_stats": lambda device=None: _ask_target("reset_peak_memory_stats"),
    "memory_stats": lambda device=None: defaultdict(int, _ask_target("memory_stats", {})),
    "memory_summary": lambda *args, **kwargs: f"CUDA is redirected to {Target.device}.",
    "mem_get_info": lambda device=None: _ask_target("mem_get_info") or (_total_memory(),) * 2,
    "current_stream": _Stream,
    "default_stream": _Stream,
    "stream": _no_context,
    "manual_seed": _manual_seed,
    "manual_seed_all": _manual_seed,
    "seed": _seed,
    "seed_all": _seed,
    "initial_seed": lambda: getattr(_random(), "initial_seed", torch.initial_seed)(),
    "get_rng_state": lambda device=None: _random().get_rng_state(),
    "get_rng_state_all": lambda: [_random().get_rng_state()],
    "set_rng_state": _set_rng_state,
    "set_rng_state_all": _set_rng_state_all,
    **{name: _allocated(name) for name in _MEMORY.split()},
    **dict.fromkeys(_IDLE.split(), _nothing),
}
# PyTorch calls these on the program's behalf, as in `fork_rng(devices=[0])`.
_FOR_EVERYONE = "get_rng_state", "set_rng_state"
_CLASSES = {"Event": _Event, "Stream": _Stream, "device": _Stream, "device_of": _Stream}


def _for_the_program(owner: Any, name: str, stand_in: Callable[..., Any], depth: int = 1) -> Any:
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return (original if _wants_truth(depth) else stand_in)(*args, **kwargs)

    return replacement


def _for_everyone(owner: Any, name: str, stand_in: Callable[..., Any]) -> Any:
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if Target.is_active else original)(*args, **kwargs)

    return replacement


def _hidden_unless_target(owner: Any, kind: str) -> Patch:
    """Or a library would choose this GPU for the model, while the project's data goes elsewhere."""
    original = owner.is_available

    @functools.wraps(original, updated=())
    def is_available() -> bool:
        return (kind == Target.device.type or _wants_truth(1)) and original()

    return owner, "is_available", is_available


def patches() -> Iterator[Patch]:
    cuda, nvtx = torch.cuda, torch.cuda.nvtx
    yield torch.Tensor, "get_device", _GetDevice(torch.Tensor, "get_device")
    for owner, name in (torch.backends.mps, "mps"), (torch.mps, "mps"), (torch.xpu, "xpu"):
        yield _hidden_unless_target(owner, name)
    for name, stand_in in _FUNCTIONS.items():
        if name in _FOR_EVERYONE:
            yield cuda, name, _for_everyone(cuda, name, stand_in)
        elif hasattr(cuda, name):
            yield cuda, name, _for_the_program(cuda, name, stand_in)
    for name in ("range_push", "range_pop", "mark"):
        yield nvtx, name, _for_everyone(nvtx, name, _nothing)
    for name, kind in _CLASSES.items():
        yield built_by(cuda, name, _for_the_program(cuda, name, kind, depth=2), kind)
