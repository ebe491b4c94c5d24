"""Making, moving and loading tensors."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from ..._private import default_device_class, functional_tensor_class, script_like
from .memory import made_on_card, moved
from .patching import (
    Function,
    Method,
    Patch,
    Target,
    built_by,
    names_cuda,
    redirected,
    with_arguments,
)

_FACTORIES = {
    torch: """
        arange bartlett_window blackman_window empty empty_like empty_permuted
        empty_strided eye full full_like hamming_window hann_window kaiser_window linspace logspace
        normal ones ones_like rand rand_like randint randint_like randn randn_like randperm range
        scalar_tensor sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor
        sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor tensor tril_indices triu_indices
        zeros zeros_like
    """,
    torch.fft: "fftfreq rfftfreq",
    torch.nested: "as_nested_tensor nested_tensor",
}
_FACTORY_METHODS = "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros"
_KINDS = "BFloat16 Bool Byte Char Double Float Half Int Long Short"


class _Factory(Function):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs and Target.is_active:
            if "pin_memory" in kwargs:
                kwargs["pin_memory"] = False
            if names_cuda(kwargs.get("device")):
                kwargs["device"] = Target.device
                return made_on_card(self.original(*args, **kwargs))
        return self.original(*args, **kwargs)


class _FactoryMethod(_Factory, Method):
    pass


class _Conversion(Function):
    """`as_tensor` and `asarray`, which share their argument's memory where they can."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not names_cuda(kwargs.get("device")):
            return self.original(*args, **kwargs)
        kwargs["device"] = redirected(kwargs["device"])
        source = args[0] if args else kwargs.get("data", kwargs.get("obj"))
        return moved(source, self.original(*args, **kwargs), to_card=True)


class _To(Method):
    def __call__(self, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        device = args[0] if args else kwargs.get("device")
        to_card = names_cuda(device)
        # A `torch.device` of the CPU may be some `x.device`, and so mean the card.
        if not (to_card or (isinstance(device, str) and device == "cpu")):
            return self.original(tensor, *args, **kwargs)
        kwargs.pop("device", None)
        result = self.original(tensor, redirected(device), *args[1:], **kwargs)
        return moved(tensor, result, to_card=to_card)


class _ModuleTo(Method):
    """It hands the device on to `Tensor.to`, but refuses an integer if there is no accelerator."""

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if Target.is_active and names_cuda(args[0] if args else kwargs.get("device")):
            kwargs.pop("device", None)
            args = "cuda", *args[1:]
        return self.original(module, *args, **kwargs)


class _Cuda(Method):
    def __call__(
        self, tensor: Any, /, device: Any = None, non_blocking: bool = False, **kw: Any
    ) -> Any:
        if Target.is_active:
            return moved(tensor, tensor.to(Target.device, **kw), to_card=True)
        return self.original(tensor, device, non_blocking, **kw)


class _Cpu(Method):
    def __call__(self, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        return moved(tensor, self.original(tensor, *args, **kwargs), to_card=False)


class _Type(Method):
    def __call__(self, tensor: Any, /, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dtype, str) and dtype.startswith("torch.cuda."):
            dtype = getattr(torch.cuda, dtype.removeprefix("torch.cuda."), dtype)
        if isinstance(dtype, _LegacyType):
            return tensor.to("cuda", dtype.dtype)
        return self.original(tensor, dtype, *args, **kwargs)


class _PinMemory(Method):
    def __call__(self, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        return tensor if Target.is_active else self.original(tensor, *args, **kwargs)


class _RecordStream(Method):
    def __call__(self, tensor: Any, /, stream: Any) -> None:
        if not Target.is_active:
            self.original(tensor, stream)


class _LegacyType(type):
    """The class of `torch.cuda.FloatTensor` and its kin."""

    dtype: torch.dtype
    is_cuda, is_sparse, layout = True, False, torch.strided

    def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], torch.Tensor) and args[0].dtype == cls.dtype:
            return args[0].cuda()
        return getattr(torch, cls.__name__)(*args, **kwargs).cuda()

    def __instancecheck__(cls, instance: Any) -> bool:
        kind = Target.device.type if Target.is_active else "cuda"
        is_tensor = isinstance(instance, torch.Tensor)
        return is_tensor and (instance.dtype, instance.device.type) == (cls.dtype, kind)


def _legacy_types() -> Iterator[Patch]:
    for name in (f"{kind}Tensor" for kind in _KINDS.split()):
        namespace = {"dtype": getattr(torch, name).dtype, "__module__": "torch.cuda"}
        yield torch.cuda, name, _LegacyType(name, (), namespace)
    original = torch.set_default_tensor_type

    @functools.wraps(original)
    def set_default_tensor_type(t: Any, /) -> None:
        name = f"torch.cuda.{t.__name__}" if isinstance(t, _LegacyType) else t
        is_cuda = isinstance(name, str) and name.startswith("torch.cuda.")
        if not Target.is_active:
            return original(name)
        original(name.replace(".cuda", "") if is_cuda else name)
        if Target.device.type != "cpu":
            torch.set_default_device(Target.device if is_cuda else None)
        return None

    yield torch, "set_default_tensor_type", set_default_tensor_type


def _storage_cuda(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
    return storage if storage.device == Target.device else storage.to(device=Target.device)


def _redirected_name(location: Any) -> Any:
    return str(Target.device) if names_cuda(location) else location


def patches() -> Iterator[Patch]:
    factories = [(_Factory, owner, names) for owner, names in _FACTORIES.items()]
    for wrapper, owner, names in [*factories, (_Conversion, torch, "as_tensor asarray")]:
        for name in names.split():
            function = wrapper(owner, name)
            script_like(function, function.original)
            yield owner, name, function
    methods: dict[str, type[Method]] = {
        **dict.fromkeys(_FACTORY_METHODS.split(), _FactoryMethod),
        "to": _To,
        "cuda": _Cuda,
        "cpu": _Cpu,
        "type": _Type,
        "pin_memory": _PinMemory,
        "record_stream": _RecordStream,
    }
    for name, kind in methods.items():
        yield torch.Tensor, name, kind(torch.Tensor, name)
    yield torch.nn.Module, "to", _ModuleTo(torch.nn.Module, "to")
    yield functional_tensor_class(), "cuda", _Cuda(functional_tensor_class(), "cuda")
    yield from _legacy_types()

    generator = torch.Generator
    yield built_by(torch, "Generator", lambda device="cpu": generator(redirected(device)))
    yield with_arguments(default_device_class(), "__init__", device=redirected)
    yield torch.UntypedStorage, "cuda", _storage_cuda
    yield with_arguments(torch.serialization, "default_restore_location", location=_redirected_name)
    yield with_arguments(torch.jit, "load", map_location=redirected)
