"""Choices that `sparse3d tune` makes for a machine, and how a backend reads them.

A backend makes one `Tuning` for each device, returns it from a method `tuning(like)`, and looks up
`tuning.values[name]` on each call:

    wide = [Workload("gather", "float32", width, 48) for width in (128, 256, 512)]
    setting = Setting("matmul from/float32", None, (128, 256, 512, None), wide)
    tuning = Tuning("cpu", "znver4, 8 threads", [numba, framework.xp], [setting])

The command finds that method, puts each candidate into `values`, and runs the backend's own
products on the workloads. It checks every result against `portable`'s, so a backend supplies no
timing and no check. Nothing is timed at any other time.
"""

import contextlib
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple, Protocol

from .._core.cache import Cache
from .._core.framework import Array
from .._version import __version__
from .choice import Backend, BackendWarning


class Workload(NamedTuple):
    """A 3x3x3 submanifold layer on a sphere shell, of about `3.9 * resolution**2` voxels."""

    product: Literal["gather", "weight"]  # The forward pass and input gradient, or the weight's.
    dtype: str  # Such as "bfloat16". "tf32" is float32 where PyTorch is allowed to round it.
    channels: int
    resolution: int


class Setting(NamedTuple):
    """One choice. The candidate with the least geometric mean time over the workloads wins.

    Values are numbers, strings, None or tuples of them. A stored one counts only if it is the
    default or a candidate, so each of those must give right results for every layer.
    """

    name: str
    default: Any
    candidates: Sequence[Any]
    workloads: Sequence[Workload]

    @property
    def choices(self) -> list[Any]:
        return list(dict.fromkeys([self.default, *self.candidates]))


class Tuning:
    """A backend's settings on one kind of device. They are tuned one by one, in order.

    Args:
        device: Whatever decides the winners, such as the processor's model and the thread count.
        libraries: Imported modules, whose `__version__` the stored winners are tied to.
    """

    def __init__(
        self,
        backend: str,
        device: str,
        libraries: Iterable[ModuleType],
        settings: Iterable[Setting],
    ) -> None:
        self.backend, self.device = backend, device
        self.settings = {setting.name: setting for setting in settings}
        self.versions = {each.__name__: str(each.__version__) for each in libraries}
        self.versions["sparse3d"] = __version__
        self.defaults = {name: setting.default for name, setting in self.settings.items()}
        self.cache = Cache()  # For what a backend derives from `values`. Emptied when one changes.

    @functools.cached_property
    def values(self) -> dict[str, Any]:
        """Each setting's winner, else its default. Only the first use reads the file."""
        try:
            return self.defaults | self.stored()
        except ValueError as reason:
            warnings.warn(
                f"sparse3d uses its default {self.backend!r} settings, because {reason}. "
                "Run `sparse3d tune` again, or delete that file.",
                BackendWarning,
                stacklevel=3,
            )
            return dict(self.defaults)

    def choose(self, name: str, value: Any) -> None:
        """Give one setting a value, in every thread of this process."""
        self.values[name] = value
        self.cache.clear()

    @contextlib.contextmanager
    def trying(self, name: str, value: Any) -> Iterator[None]:
        before = self.values[name]
        self.choose(name, value)
        try:
            yield
        finally:
            self.choose(name, before)

    @property
    def path(self) -> Path:
        """Environments with other versions have files of their own, beside this one."""
        family = _digest([self.device, sorted(self.versions)])
        return cache_folder() / f"{self.backend}-{family}-{_digest(self.versions)}.json"

    def files(self) -> list[Path]:
        """This device's files, for any versions of the libraries."""
        path = self.path
        try:
            return sorted(path.parent.glob(f"{path.name.rpartition('-')[0]}-*.json"))
        except OSError:  # A home that cannot be entered holds nothing of this user's.
            return []

    def stored(self) -> dict[str, Any]:
        """The winners on disk. Raises ValueError, with the reason, if they cannot be used."""
        path, files = self.path, self.files()
        if not files:
            return {}
        if path not in files:
            raise ValueError(f"{files[0]} was tuned with other versions of the libraries")
        try:
            content = json.loads(path.read_bytes())
            if content["device"] != self.device or content["versions"] != self.versions:
                raise ValueError("it names another device or other versions")
            return {name: self._known(name, value) for name, value in content["winners"].items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as why:
            raise ValueError(f"{path} is damaged or outdated ({why})") from why

    def text(self, winners: Mapping[str, Any]) -> str:
        """What `stored` reads."""
        return json.dumps({"device": self.device, "versions": self.versions, "winners": winners})

    def _known(self, name: str, value: Any) -> Any:
        """The setting's own object. Compared as text, so that neither 1.0 nor true passes for 1."""
        setting, text = self.settings.get(name), json.dumps(value)
        for each in setting.choices if setting else ():
            if json.dumps(each) == text:
                return each
        raise ValueError(f"{name!r} cannot be {text[:80]}")


class TunableBackend(Backend, Protocol):
    """It may also have `compile_ahead(like, settings)`, which yields as it compiles candidates."""

    def tuning(self, like: Array) -> Tuning:
        """The same object for every array on one device."""


def cache_folder() -> Path:
    if chosen := os.environ.get("SPARSE3D_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # Here, so that importing sparse3d does not wait for it.

    return platformdirs.user_cache_path("sparse3d", appauthor=False)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
