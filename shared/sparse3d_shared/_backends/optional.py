"""The `cpu` backend, for layers that can do without it whatever backend is forced."""

from collections.abc import Callable

from .choice import Backend, BackendBroken, BackendUnfit, forced_backend, warn_broken


def optional_cpu(load: Callable[[], Backend]) -> Backend | None:
    """What `load` gives, or None if it cannot run or another backend is forced."""
    if forced_backend() not in (None, "cpu"):
        return None
    try:
        return load()
    except BackendUnfit:
        return None
    except BackendBroken as reason:
        warn_broken("cpu", reason)
        return None
