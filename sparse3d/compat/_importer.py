"""Serving tables of names as modules, ahead of anything on the path."""

import importlib
import sys
from collections.abc import Callable, Iterable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from ._metadata import distributions

# Each module's contents, by its dotted name.
Modules = dict[str, dict[str, Any]]
Adjustment = Callable[[ModuleType], None]
ORIGIN = "sparse3d.compat"


def named(*objects: Any) -> dict[str, Any]:
    return {each.__name__: each for each in objects}


def under(package: str, modules: Modules) -> Modules:
    """`modules` as submodules of `package`; "" is the package itself."""
    return {f"{package}.{name}".rstrip("."): contents for name, contents in modules.items()}


def union(tables: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return {name: value for table in tables for name, value in table.items()}


def roots(modules: Modules) -> list[str]:
    """The modules whose parent is not among them."""
    return [name for name in modules if name.rpartition(".")[0] not in modules]


def setter(module: str, name: str) -> Any:
    """A function that assigns a variable of a provided module."""
    return lambda value: setattr(sys.modules[module], name, value)


def unavailable(module: str, *names: str) -> dict[str, Any]:
    """Functions of `module` that can be imported, but raise an error when they are called."""

    def function(name: str) -> Callable[..., NoReturn]:
        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            """sparse3d does not provide this function."""
            raise NotImplementedError(
                f"{_lacking(module, name)} It needs the real package, on a device that it serves."
            )

        refuse.__module__, refuse.__name__, refuse.__qualname__ = module, name, name
        return refuse

    return {name: function(name) for name in names}


def _lacking(module: str, name: str) -> str:
    return f"sparse3d does not provide {module}.{name}."


def find_with(
    finders: Iterable[Any], name: str, path: Any, target: Any = None
) -> ModuleSpec | None:
    specs = (each.find_spec(name, path, target) for each in finders if hasattr(each, "find_spec"))
    return next(filter(None, specs), None)


class _Finder(MetaPathFinder):
    """Marks our entries in `sys.meta_path`."""


class _Tables(_Finder, Loader):
    def __init__(self) -> None:
        self.modules: Modules = {}

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname not in self.modules:
            return None
        # An empty search path keeps the real package's other submodules out of reach.
        return ModuleSpec(fullname, self, origin=ORIGIN, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        pass


class _Adapters(_Tables):
    def __init__(self) -> None:
        super().__init__()
        self.versions: dict[str, str | None] = {}

    def find_distributions(self, context: Any = None) -> list[Any]:
        return distributions(context, self.modules)

    def exec_module(self, module: ModuleType) -> None:
        package, contents = module.__name__, self.modules[module.__name__]

        def __getattr__(name: str) -> NoReturn:
            raise AttributeError(_lacking(package, name))

        # Users reach submodules as attributes, after importing only the package.
        for name in list(self.modules):
            if name.rpartition(".")[0] == package:
                importlib.import_module(name)
        # Last, since a function may have the name of its submodule.
        vars(module).update({"__getattr__": __getattr__} | contents)


class _MissingParents(_Tables):
    """Asked last, so that it supplies a parent such as `trellis2` only if the user has none."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = super().find_spec(fullname)
        if spec is not None or _is_probe():
            return spec
        parent, _, name = fullname.rpartition(".")
        loader = getattr(sys.modules.get(parent), "__loader__", None)
        # The errors have no `name`, or `from x import y` would replace them with its own message.
        if loader is _ADAPTERS:
            raise ModuleNotFoundError(_lacking(parent, name))
        if loader is self:
            raise ModuleNotFoundError(
                f"{_lacking(parent, name)} It belongs to {parent} itself, which is not on sys.path."
            )
        return None


def _is_probe() -> bool:
    """Whether `importlib.util.find_spec` is asking, which expects None where an import fails."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_find_spec":
        frame = frame.f_back
    return frame is None or frame.f_back.f_code.co_name != "_find_and_load_unlocked"


class _Adjuster(_Finder):
    def __init__(self) -> None:
        self.modules: dict[str, list[Adjustment]] = {}

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname not in self.modules:
            return None
        spec = find_with(sys.meta_path[sys.meta_path.index(self) + 1 :], fullname, path, target)
        if spec is not None and spec.loader is not None:
            spec.loader = _AdjustingLoader(spec.loader, self.modules[fullname])
        return spec


class _AdjustingLoader(Loader):
    def __init__(self, loader: Loader, adjustments: list[Adjustment]) -> None:
        self._loader, self._adjustments = loader, adjustments

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for adjust in self._adjustments:
            adjust(module)


_ADJUSTER, _ADAPTERS, _MISSING_PARENTS = _Adjuster(), _Adapters(), _MissingParents()


def other_finders() -> list[Any]:
    return [finder for finder in sys.meta_path if not isinstance(finder, _Finder)]


def _take_places() -> None:
    sys.meta_path[:] = [_ADJUSTER, _ADAPTERS, *other_finders(), _MISSING_PARENTS]


def provide(library: str, modules: Modules, version: str | None = None) -> None:
    """Serve `modules`. One whose parent is not among them goes inside the real package."""
    for name in modules:
        loaded = sys.modules.get(name)
        if loaded is not None and getattr(loaded, "__loader__", None) is not _ADAPTERS:
            raise RuntimeError(
                f"install({library!r}) came too late: the real {name} is imported already. Call "
                f"it first, before importing {library} or any model that uses it."
            )
    if (installed := _ADAPTERS.versions.setdefault(library, version)) != version:
        raise RuntimeError(
            f"{library} {installed} is installed already, and a process cannot also have {version}."
        )
    for name, contents in modules.items():
        if sys.modules.get(name) is None:
            sys.modules.pop(name, None)  # An entry of None blocks the import.
        _ADAPTERS.modules.setdefault(name, contents)
        while (name := name.rpartition(".")[0]) and name not in modules:
            _MISSING_PARENTS.modules[name] = {}
    _take_places()


def after_import(name: str, adjust: Adjustment) -> None:
    """Call `adjust` on a real module as soon as its code has run, or now if it is imported."""
    adjustments = _ADJUSTER.modules.setdefault(name, [])
    if adjust not in adjustments:
        adjustments.append(adjust)
        _take_places()
        if sys.modules.get(name) is not None:
            adjust(sys.modules[name])
