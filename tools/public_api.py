"""A Griffe extension that gives mkdocstrings the public API as it is after import.

Griffe's own readers miss much of it. The source does not show a docstring that is assigned to
`__doc__` or a constructor that comes from PyTorch, and inspection follows `__module__`, which names
the public package and not the file that defines a class.
"""

import importlib
import inspect
import re
from typing import Any

import griffe

_PUBLIC_DESPITE_UNDERSCORE = {"_scale", "_shape"}
# Python and the frameworks call these; users do not.
_HOOKS = {"extra_repr"} | {
    f"__{name}__"
    for name in (
        *("class_getitem", "copy", "deepcopy", "delattr", "eq", "getstate", "hash"),
        *("init_subclass", "reduce", "reduce_ex", "replace", "repr", "setattr", "setstate"),
    )
}


class PublicApi(griffe.Extension):
    """Leaves in each module only the names of its `__all__`, then its public submodules."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        _describe_module(pkg)


def _describe_module(module: griffe.Module) -> None:
    live = importlib.import_module(module.path)
    submodules = {
        name: member
        for name, member in sorted(module.members.items())
        if isinstance(member, griffe.Module) and not name.startswith("_")
    }
    module.members.clear()
    module.imports.clear()
    for name in live.__all__:
        module.set_member(name, _describe(name, getattr(live, name)))
    for name, submodule in submodules.items():
        _describe_module(submodule)
        module.set_member(name, submodule)
    module.exports = [*module.members]


def _describe(name: str, value: Any) -> griffe.Object:
    if inspect.isclass(value):
        return _describe_class(name, value)
    if callable(value):
        return _describe_function(name, value, value.__doc__)
    return griffe.Attribute(name, value=repr(value))


def _describe_class(name: str, cls: type) -> griffe.Class:
    described = griffe.Class(name, docstring=_docstring(cls.__doc__))
    constructor = inspect.getattr_static(cls, "__init__")
    if inspect.isfunction(constructor):
        described.set_member("__init__", _describe_function("__init__", constructor, None))
    for member, definitions in _own_members(cls).items():
        # An override without a docstring keeps its base's.
        text = next(filter(None, map(_text_of, definitions)), None)
        described.set_member(member, _describe_member(cls, member, text))
    return described


def _own_members(cls: type) -> dict[str, list[Any]]:
    """Each public method and property of ours, with its definitions from the most derived on."""
    members: dict[str, list[Any]] = {}
    for base in cls.__mro__:
        if not base.__module__.startswith("sparse3d"):
            continue
        for name, value in vars(base).items():
            if _is_shown(name) and (inspect.isroutine(value) or isinstance(value, property)):
                members.setdefault(name, []).append(value)
    if "forward" in members:
        members.pop("__call__", None)  # It only passes its arguments on.
    return dict(sorted(members.items(), key=lambda item: (item[0].startswith("_"), item[0])))


def _is_shown(name: str) -> bool:
    if name in _HOOKS or name == "__init__":
        return False
    return not name.startswith("_") or name.endswith("__") or name in _PUBLIC_DESPITE_UNDERSCORE


def _text_of(definition: Any) -> str | None:
    return getattr(definition, "__func__", definition).__doc__


def _describe_member(cls: type, name: str, text: str | None) -> griffe.Object:
    definition = inspect.getattr_static(cls, name)
    described: griffe.Object
    if not callable(getattr(definition, "__func__", definition)):  # A property, or a descriptor.
        is_writable = getattr(definition, "fset", True)
        described = griffe.Attribute(name, docstring=_docstring(text))
        described.labels.update(["property", "writable"] if is_writable else ["property"])
    else:
        described = _describe_function(name, getattr(cls, name), text)
        if isinstance(definition, (classmethod, staticmethod)):
            described.labels.add(type(definition).__name__)
    return described


def _describe_function(name: str, function: Any, text: str | None) -> griffe.Function:
    """Annotations are left out: most are private aliases, and the docstrings give the shapes."""
    parameters = [
        griffe.Parameter(
            parameter.name,
            kind=griffe.ParameterKind[parameter.kind.name.lower()],
            default=None if parameter.default is parameter.empty else _source(parameter.default),
        )
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "_structure"  # How FSDP rebuilds a tensor.
    ]
    return griffe.Function(
        name, parameters=griffe.Parameters(*parameters), docstring=_docstring(text)
    )


def _source(default: Any) -> str:
    return repr(default).replace("'", '"')


def _docstring(text: str | None) -> griffe.Docstring | None:
    if not text:
        return None
    # Outside code, the star of a shape such as (N, *C) would start emphasis.
    text = re.sub(r"(`[^`]*`)|\*(?=C\b)", lambda match: match[1] or r"\*", text)
    return griffe.Docstring(text, parser="google", parser_options={"warn_missing_types": False})
