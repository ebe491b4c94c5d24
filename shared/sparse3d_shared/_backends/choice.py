"""What a backend provides, and how one is chosen."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Protocol

from .._core.checks import check_choice
from .._core.framework import Array
from .._core.plan_ops import PlanArray
from .._geometry.kernel_geometry import KernelGeometry
from .._geometry.keys import SiteIndex
from .._geometry.neighbours import NeighbourTable

BACKEND_NAMES = ("portable", "cpu", "triton", "metal")

_forced: ContextVar[str | None] = ContextVar("sparse3d_backend", default=None)
_warned: set[str] = set()


class BackendWarning(RuntimeWarning):
    """A fast backend is missing or broken, and a slower one runs in its place."""


class BackendUnfit(Exception):
    """A backend is not meant for this call, such as `cpu` for a GPU. Passed over silently."""


class BackendBroken(Exception):
    """A backend should serve this call but cannot. Passed over with one warning."""


class BackendFaulty(BackendBroken):
    """It is installed, but its kernels failed or were wrong, so the self-check fails too."""


class Backend(Protocol):
    """Neighbour search and two products over a table. Operands are checked and share a dtype.

    Weights have shape (G, C_out / G, K, C_in / G) for G groups and K taps, with any strides.
    """

    name: str

    def search(self, sources: SiteIndex, targets: SiteIndex, geometry: KernelGeometry) -> PlanArray:
        """The entries of the table between two non-empty sets."""

    def gather_multiply(
        self, feats: Array, weight: Array, bias: Array | None, table: NeighbourTable, mirrored: bool
    ) -> Array:
        """`out[t] = bias + sum_k weight[:, k] @ feats[table[t, k]]`; `mirrored` reverses k."""

    def weight_gradient(
        self, target_feats: Array, source_feats: Array, table: NeighbourTable, groups: int
    ) -> Array:
        """`out[:, k] = sum_t outer(target_feats[t], source_feats[table[t, k]])`, per group."""


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Force a backend in this thread, over `SPARSE3D_BACKEND`. None or "auto" chooses freely.

    A forced backend that cannot run raises instead of falling back. A backward pass uses the
    backend of its forward pass.
    """
    name = "auto" if name is None else name
    check_choice("The backend", name, ("auto", *BACKEND_NAMES))
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def forced_backend() -> str | None:
    name = _forced.get()
    if name is None:
        name = os.environ.get("SPARSE3D_BACKEND")
        if not name:
            return None
        check_choice("SPARSE3D_BACKEND", name, ("auto", *BACKEND_NAMES))
    return None if name == "auto" else name


def choose_backend(
    fast: Mapping[str, Callable[..., Backend]], portable: Backend, *operands: Array
) -> Backend:
    """The forced backend, else the first of `fast` that loads for `operands`, else `portable`."""
    forced = forced_backend()
    if forced == portable.name:
        return portable
    if forced is not None:
        try:
            if forced not in fast:
                raise BackendUnfit("this framework does not have it")
            return fast[forced](*operands)
        except (BackendUnfit, BackendBroken) as reason:
            raise refusal(forced, reason) from reason
    for name, load in fast.items():
        try:
            return load(*operands)
        except BackendUnfit:
            continue
        except BackendBroken as reason:
            warn_broken(name, reason)
    return portable


def is_out_of_memory(error: Exception) -> bool:
    """Such an error may pass, so it is no verdict on a backend. Drivers give it no common type."""
    return isinstance(error, MemoryError) or "out of memory" in str(error).lower()


def refusal(name: str, reason: Exception) -> ValueError:
    return ValueError(
        f"The backend {name!r} was forced but cannot run: {reason}. "
        "Unset SPARSE3D_BACKEND, or leave use_backend, to choose automatically."
    )


def warn_broken(name: str, reason: Exception) -> None:
    message = f"sparse3d cannot use its {name!r} backend and will be slower: {reason}."
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, BackendWarning, stacklevel=3)
