"""In a process under `sparse3d run`: adapters at their first import, and redirection at PyTorch's.

It loads at start-up, so it imports nothing heavy until the program does.
"""

import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ._importer import ORIGIN, Modules, after_import, find_with, roots
from ._metadata import distributions
from ._registry import ADAPTERS
from ._report import Report

_REPORT = Report()


class _FirstImports(MetaPathFinder, Loader):
    """Runs a step before a module's first import. Merely asking for its spec runs nothing."""

    def __init__(self) -> None:
        self.steps: dict[str, Callable[[], None]] = {}

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname not in self.steps:
            return None
        spec = ModuleSpec(fullname, self, origin=ORIGIN, is_package=True)
        real = self._real_spec(fullname, path)
        if real is not None:
            spec.origin = real.origin
            spec.submodule_search_locations = real.submodule_search_locations
        return spec

    def _real_spec(self, name: str, path: Any = None) -> Any:
        return find_with(sys.meta_path[sys.meta_path.index(self) + 1 :], name, path)

    def get_code(self, name: str) -> Any:
        """For `-m`, when the user's own script has such a name as `pointnet2.py`."""
        return self._real_spec(name).loader.get_code(name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        del sys.modules[name]  # The import returns whatever takes its place.
        self.steps.pop(name, lambda: None)()
        __import__(name)

    def find_distributions(self, context: Any = None) -> list[Any]:
        # A real helper package may yet be kept, so it answers for itself.
        helpers = [name for each in ADAPTERS.values() if each.real_serves for name in each.triggers]
        real = set(filter(PathFinder.find_spec, helpers))
        return distributions(context, self.steps.keys() - real)


_FIRST = _FirstImports()


class _Device:
    kind: str | None = None


def _has_sparse3d() -> bool:
    """A program may start a Python of another environment, which is left as it is."""
    return "sparse3d" in sys.modules or find_with(sys.meta_path, "sparse3d", None) is not None


def _after_torch(torch: ModuleType) -> None:
    # If sparse3d is already importing PyTorch, redirection waits for sparse3d's import to end.
    if "sparse3d" not in sys.modules and _has_sparse3d():
        importlib.import_module("sparse3d")


def _redirect(sparse3d: Any) -> None:
    if _Device.kind is not None:
        return
    torch = sys.modules["torch"]
    # `is_available` would start the driver, which fixes CUDA_VISIBLE_DEVICES and breaks forks.
    device = os.environ.get("SPARSE3D_RUN_DEVICE") or (
        "cuda" if torch.cuda.device_count() else "cpu"
    )
    try:
        _Device.kind = sparse3d.compat.redirect_cuda(device).device.type
    except ValueError as error:
        raise SystemExit(f"sparse3d run --device: {error}") from None
    if _Device.kind != "cuda":
        _REPORT.redirected(device)
    # The line waits for the first model, by when a program has made its imports.
    torch.nn.modules.module.register_module_parameter_registration_hook(_REPORT.write)


def _install(library: str) -> None:
    adapter = ADAPTERS[library]
    for name in adapter.triggers:
        _FIRST.steps.pop(name, None)
    if not _has_sparse3d():
        print(
            f"sparse3d: {library} is not replaced: {sys.executable} lacks sparse3d.",
            file=sys.stderr,
        )
        return
    compat = importlib.import_module("sparse3d.compat")
    version = os.environ.get(f"SPARSE3D_RUN_{library.upper()}") or None
    modules, version = compat._loading.load(library, version)
    label = f" {version}" if version else ""

    def provide(part: Modules) -> None:
        compat._importer.provide(library, part, version)
        for root in roots(part):
            top = root.partition(".")[0]
            name = top if top == root else f"parts of {top}"
            compat._importer.after_import(root, lambda _, n=name: _REPORT.replaced(n + label))

    if _Device.kind not in adapter.real_serves:
        provide(modules)
        return
    for root in roots(modules):
        part = {name: table for name, table in modules.items() if _is_within(name, root)}
        _FIRST.steps[root] = partial(_real_or, root, partial(provide, part))


def _is_within(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")


def _real_or(name: str, provide: Callable[[], None]) -> None:
    try:
        real = importlib.import_module(name)
    except Exception:  # A build for another PyTorch fails in many ways.
        real = None
    # A bare folder of that name has no file. PyG's packages give -1 if built without CUDA.
    lacks_cuda = _Device.kind == "cuda" and getattr(real, "cuda_version", None) == -1
    if getattr(real, "__file__", None) is None or lacks_cuda:
        for loaded in [loaded for loaded in sys.modules if _is_within(loaded, name)]:
            del sys.modules[loaded]
        provide()


def start() -> None:
    for library, adapter in ADAPTERS.items():
        _FIRST.steps |= dict.fromkeys(adapter.triggers, partial(_install, library))
    sys.meta_path.insert(0, _FIRST)
    after_import("torch", _after_torch)
    after_import("sparse3d", _redirect)
