"""Serving tables of names as modules, ahead of anything on the path."""

import importlib
import sys
from collections.abc import Iterable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each module's contents, by its dotted name.
Modules = dict[str, dict[str, Any]]


def named(*objects: Any) -> dict[str, Any]:
    return {each.__name__: each for each in objects}


def under(package: str, modules: Modules) -> Modules:
    """`modules` as submodules of `package`; "" is the package itself."""
    return {f"{package}.{name}".rstrip("."): contents for name, contents in modules.items()}


def union(tables: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return {name: value for table in tables for name, value in table.items()}


def setter(module: str, name: str) -> Any:
    """A function that assigns a variable of a provided module."""
    return lambda value: setattr(sys.modules[module], name, value)


class _Finder(MetaPathFinder, Loader):
    def __init__(self, loads_children: bool) -> None:
        self.modules: Modules = {}
        self._loads_children = loads_children

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname not in self.modules:
            return None
        # An empty search path keeps the real package's other submodules out of reach.
        return ModuleSpec(fullname, self, origin="sparse3d.compat", is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self.modules[module.__name__])
        # Users reach submodules as attributes, after importing only the package.
        for name in list(self.modules) if self._loads_children else []:
            if name.rpartition(".")[0] == module.__name__:
                importlib.import_module(name)


_ADAPTERS = _Finder(loads_children=True)
# Asked last, so that it supplies a parent such as `trellis2` only if the user has none.
_MISSING_PARENTS = _Finder(loads_children=False)


def provide(library: str, modules: Modules) -> None:
    for name in modules:
        loaded = sys.modules.get(name)
        if loaded is not None and getattr(loaded, "__loader__", None) is not _ADAPTERS:
            raise RuntimeError(
                f"install({library!r}) came too late: the real {name} is imported already. Call "
                f"it first, before importing {library} or any model that uses it."
            )
    for name, contents in modules.items():
        if sys.modules.get(name) is None:
            sys.modules.pop(name, None)  # An entry of None blocks the import.
        _ADAPTERS.modules.setdefault(name, contents)
        while (name := name.rpartition(".")[0]) and name not in modules:
            _MISSING_PARENTS.modules[name] = {}
    others = [finder for finder in sys.meta_path if not isinstance(finder, _Finder)]
    sys.meta_path[:] = [_ADAPTERS, *others, _MISSING_PARENTS]
