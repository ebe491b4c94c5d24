"""Everything private to PyTorch that the library uses, so that a new release breaks one file."""

import collections
import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.fx._pytree import register_pytree_flatten_spec
from torch.utils import _python_dispatch, _pytree

# The library that has PyTorch's OpenMP runtime among its dependencies.
EXTENSION_FILE = torch._C.__file__
# The method in which `DistributedDataParallel` refuses `SyncBatchNorm` on a CPU.
SYNC_BATCH_NORM_CHECK = "_passing_sync_batchnorm_handle"

_frame_hook = getattr(
    torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: sys.modules.get("torch._dynamo")
)
_is_jit_tracing = torch._C._is_tracing
_is_func_active = torch._C._are_functorch_transforms_active
_dispatch_modes, _function_modes = (
    torch._C._len_torch_dispatch_stack,
    torch._C._len_torch_function_stack,
)

# How many dispatch modes watch this thread. `FlopCounterMode` is one.
count_dispatch_modes = _dispatch_modes
# Whether a tensor is one of autograd's zeros, which have a shape but no memory.
is_zero_tensor = torch.Tensor._is_zerotensor
# Whether a gradient is one of many, as `is_grads_batched` makes them. It has no memory either.
is_batched = torch._C._functorch.is_legacy_batchedtensor

_recorded_forms: ContextVar[Mapping[Any, Any] | None] = ContextVar("forms", default=None)


@torch._disable_dynamo
def _call_with_dynamo_off(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_recording():
        return _record(function, *args, **kwargs)
    return function(*args, **kwargs)


def call_untraced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run `function` between compiled graphs. Other tracers have no such place, so get an error."""
    # Switching the compiler off takes time, and seconds if that imports it. Between graphs it
    # is not compiling, but its hook would compile the next function that it sees.
    if torch.compiler.is_dynamo_compiling() or _frame_hook() is not None:
        return _call_with_dynamo_off(function, *args, **kwargs)
    if is_recording():
        return _record(function, *args, **kwargs)
    return function(*args, **kwargs)


def _record(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    form = (_recorded_forms.get() or {}).get(function)
    if form is None:
        raise _not_recordable(function.__qualname__)
    return form(*args, **kwargs)


@contextlib.contextmanager
def recording_as(forms: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Give a tracer other forms of some functions that `call_untraced` would refuse."""
    token = _recorded_forms.set(forms)
    try:
        yield
    finally:
        _recorded_forms.reset(token)


def call_uncompiled(function: Callable[..., Any], /, *args: Any) -> Any:
    """`call_untraced`, for a function that other tracers may follow."""
    if torch.compiler.is_dynamo_compiling() or _frame_hook() is not None:
        return _call_with_dynamo_off(function, *args)
    return function(*args)


def without_compilation() -> contextlib.AbstractContextManager[Any]:
    """Inside it, compiled functions run as plain Python. PyTorch 2.5 has no such switch."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()  # Nothing is compiled, and the import would take seconds.


def is_plain_call() -> bool:
    """Whether no compiler or tracer is at work, so that `call_untraced` would only call."""
    return not (torch.compiler.is_dynamo_compiling() or _frame_hook() is not None or is_recording())


def is_recording() -> bool:
    """Whether `make_fx`, `jit.trace`, `export`, `functionalize` or a fake mode runs this code.

    They see PyTorch's operations and nothing else. `torch.compile` cannot trace this question.
    """
    if _is_jit_tracing() or (_is_func_active() and _is_functionalising()):
        return True
    if not (_dispatch_modes() or _function_modes()):
        return False
    keys = torch._C._TorchDispatchModeKey
    return (
        torch._C._get_dispatch_mode(keys.PROXY) is not None
        or torch._C._get_dispatch_mode(keys.FAKE) is not None
        or torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY) is not None
    )


def _is_functionalising() -> bool:
    functorch = torch._C._functorch
    transforms = functorch.get_interpreter_stack() or ()
    return any(each.key() == functorch.TransformType.Functionalize for each in transforms)


def _not_recordable(what: str) -> RuntimeError:
    return RuntimeError(
        f"sparse3d cannot be traced through {what}, since a tracer sees neither geometry nor "
        "kernels. make_fx, torch.jit.trace and fake tensors support submanifold convolution and "
        "row-wise layers. From PyTorch 2.12, torch.export adds the other convolutions, pooling, "
        "pruning and group norm. For the rest, use torch.compile without fullgraph."
    )


def refuse_recorded_backward() -> None:
    """A graph built eagerly has kernels of its own, which run outside `call_untraced`."""
    if not torch.compiler.is_dynamo_compiling() and is_recording():
        raise _not_recordable("the backward pass of an eager call")


def refuse_fake(*tensors: torch.Tensor | None) -> None:
    """A fake tensor has no memory, even outside its mode."""
    for tensor in tensors:
        if type(tensor) is FakeTensor:
            raise _not_recordable("a read of a fake tensor")


def break_graph(reason: str) -> None:
    """End the graph being compiled, if any. With `fullgraph=True`, the error gives `reason`."""
    if torch.compiler.is_compiling():
        from torch._dynamo.comptime import comptime

        comptime(
            lambda context: context.graph_break(context.get_local("reason").as_python_constant())
        )


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, which would take seconds to import the compiler."""
    function._dynamo_marked_constant = True
    return function


@constant_when_compiled
def has_unknown_sizes() -> bool:
    """Whether the tracer at work lets an operator's result have a size that depends on the data."""
    shapes = getattr(torch._guards.detect_fake_mode(), "shape_env", None)
    return shapes is not None and shapes.allow_dynamic_output_shape_ops


def is_known(condition: Any) -> bool:
    """Whether a condition on sizes holds whatever the data. It ties no graph to them."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


# Tells a tracer a fact about sizes, which its graph then checks.
assume = torch._check
# Checks a bool tensor. Given a message, it is a step that no compiler drops.
assert_in_graph = torch._assert_async


def flop_counters() -> list[Any]:
    """Each `FlopCounterMode` that watches this thread."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    counters = [getattr(mode, "counter", mode) for mode in modes]
    return [counter for counter in counters if hasattr(counter, "flop_counts")]


@contextlib.contextmanager
def replacing_flops(counter: Any, operator: Any, flops: int) -> Iterator[None]:
    """Count `flops` for the running modules, in place of whatever runs inside.

    A registered formula would need every product to be an operator, which slows each call.
    """
    counts = counter.flop_counts
    counter.flop_counts = collections.defaultdict(collections.Counter)
    try:
        yield
    finally:
        counter.flop_counts = counts
    for module in set(counter.mod_tracker.parents):
        counts[module][operator] += flops


def register_one_leaf(
    cls: type, name: str, structure_of: Callable[[Any], Any], rebuild: Callable[[Any, Any], Any]
) -> None:
    """Make a class a pytree whose one leaf is the attribute `name`."""
    _pytree.register_pytree_node(
        cls,
        lambda x: ([getattr(x, name)], structure_of(x)),
        lambda leaves, structure: rebuild(structure, *leaves),
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
        flatten_with_keys_fn=lambda x: (
            [(_pytree.GetAttrKey(name), getattr(x, name))],
            structure_of(x),
        ),
    )

    def graph_inputs(x: Any, spec: Any) -> list[Any]:
        if structure_of(x) != spec.context:
            raise ValueError(
                "A traced program accepts only the sites or layout that it was traced with. "
                "Trace a function of plain feats and coords."
            )
        return [getattr(x, name)]

    register_pytree_flatten_spec(cls, graph_inputs)


def stall_cuda_stream(cycles: int) -> None:
    """Keep the current stream busy for so many of the card's clock cycles. The host goes on."""
    torch.cuda._sleep(cycles)


def runs_only_forward(module: torch.nn.Module) -> bool:
    """Whether calling a module runs its class's `forward` and no hook, local or global."""
    everywhere = torch.nn.modules.module
    return not (
        "forward" in vars(module)
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )


# Inside it, a subclass's `__torch_function__` is passed over.
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass


def as_subclass(cls: Any, tensor: torch.Tensor) -> Any:
    """The same memory. Unlike `Tensor.as_subclass`, it serves one with `__torch_dispatch__`."""
    return torch.Tensor._make_subclass(cls, tensor)


def hollow_tensor(cls: Any, shape: Any, dtype: Any, device: Any) -> Any:
    """An instance of a tensor subclass with a description but no memory."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def exchange_contents(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Swap what two Python objects stand for, unless C++ code holds the first too.

    `torch.utils.swap_tensors` would refuse any object with a weak reference.
    """
    with without_subclass_overrides():
        if first._use_count() > 1:  # type: ignore[attr-defined]
            return False
        torch._C._swap_tensor_impl(first, second)
    return True


def edit_count(tensor: torch.Tensor) -> int:
    return tensor._version


def collate_with(samples: list[Any], kind: type, join: Callable[..., Any]) -> Any:
    """PyTorch's default collation, with `join` for the values of one more type."""
    from torch.utils.data._utils import collate

    return collate.collate(samples, collate_fn_map=collate.default_collate_fn_map | {kind: join})


def pose_as_dataclass(cls: type, *fields: str) -> None:
    """Name the attributes that hold the class's tensors and that its constructor takes back.

    FSDP and DDP look for a module's tensors in dataclasses but not in pytrees. Finding none, FSDP
    silently leaves each rank with its own gradients.
    """
    model = dataclasses.make_dataclass(cls.__name__, fields, repr=False, eq=False)
    for name in ("__dataclass_fields__", "__dataclass_params__"):
        setattr(cls, name, getattr(model, name))


def is_transforming() -> bool:
    """Whether forward-mode AD, `torch.func` or `torch.jit.trace` must see each operation."""
    return forward_ad._current_level >= 0 or _is_func_active() or _is_jit_tracing()


def script_like(function: Any, original: Any) -> None:
    """Have TorchScript compile calls of `function` to the operator of `original`, if it has one."""
    operator = torch.jit._builtins._find_builtin(original)
    if operator is not None:
        torch.jit._builtins._register_builtin(function, operator)


def has_own_memory(tensor: torch.Tensor) -> bool:
    """False for a sparse or nested tensor, and while a transform or a trace may stand for it."""
    return tensor.layout is torch.strided and not (tensor.is_nested or is_transforming())


def default_device_class() -> type:
    """What `with torch.device(...)` and `torch.set_default_device` make."""
    from torch.utils._device import DeviceContext

    return DeviceContext


def functional_tensor_class() -> type:
    """The tensors that the compiler's second stage runs a graph on. They have their own `cuda`."""
    from torch._subclasses.functional_tensor import FunctionalTensor

    return FunctionalTensor
