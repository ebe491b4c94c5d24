"""What a module written once needs from a front end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._backends.choice import Backend
from .._backends.row_reduce import ReduceRows
from .._core.framework import Array, Framework
from .._tensors.sparse import SparseBase
from .._tensors.varlen import VarLenBase


@dataclass(frozen=True, kw_only=True)
class Parts:
    """A front end's tensor classes, kernels and makers of child modules."""

    framework: Framework
    sparse: type[SparseBase]
    var_len: type[VarLenBase]
    backend_for: Callable[[Array], Backend]
    reduce_rows: ReduceRows

    # From (shape, mean, std), a parameter drawn from a normal distribution.
    parameter: Callable[[Sequence[int], float, float], Array]
    # From (module, function, *arrays), `function(*arrays)`, recomputed for its gradient.
    checkpoint: Callable[..., Array]

    # The framework's own modules, on dense arrays.
    linear: Callable[..., Any]
    silu: Callable[[], Any]
    group: Callable[[], Any]  # An empty module, to hold named children.
    chain: Callable[[list[Any]], Any]  # Children at the parameter paths 0, 1, ...
    sequence: Callable[[list[Any]], Any]  # The same, and callable in PyTorch.

    # This library's modules, with their public arguments.
    sparse_linear: Callable[..., Any]
    gelu: Callable[..., Any]
    relu: Callable[..., Any]
    layer_norm: Callable[..., Any]  # Computes in float32.
    batch_norm: Callable[..., Any]
    convs: Mapping[int, Callable[..., Any]]  # By the number of axes.
    inverse_convs: Mapping[int, Callable[..., Any]]

    # These are made of parts themselves, so their files add them with `dataclasses.replace`.
    rms_norm: Any = None
    rotary: Any = None
    attention: Any = None
    feed_forward: Any = None
