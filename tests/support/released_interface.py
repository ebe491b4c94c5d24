"""The public interface as data, and the changes to it that would break a caller.

With `tests` on the path, `python -m support.released_interface FILE` records it. That installs the
adapters, so it needs a process of its own. A callable is described by its parameters, without
annotations, and a class by those of its constructor (under "") and by its members.
"""

import argparse
import contextlib
import enum
import importlib
import inspect
import json
import pkgutil
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from support.frontends import INSTALLED

PACKAGES = ["sparse3d_shared", "sparse3d", *(["sparse3d_mlx"] if "mlx" in INSTALLED else [])]
LIBRARIES = ["spconv", "trellis", "trellis2"]
# Marks a signature that a framework defines, and so changes with its version.
INHERITED = "<inherited>"
_NOT_INTERFACE = {"__init__", "__init_subclass__", "__getstate__", "__setstate__", "__reduce__"}


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("sparse3d")


def parameters(function):
    """Such as `["x", "/", "bias=None", "*", "groups=1"]`."""
    words, kind = [], None
    for each in inspect.signature(function).parameters.values():
        if kind == each.POSITIONAL_ONLY != each.kind:
            words.append("/")
        if each.kind == each.KEYWORD_ONLY and kind not in (each.kind, each.VAR_POSITIONAL):
            words.append("*")
        kind, default = each.kind, each.default
        word = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(kind, "") + each.name
        shown = default.__name__ if inspect.isroutine(default) else repr(default)
        words.append(word if default is each.empty else f"{word}={shown}")
    return words + ["/"] * (kind == inspect.Parameter.POSITIONAL_ONLY)


def describe(value):
    if isinstance(value, enum.EnumMeta):
        return {member.name: repr(member.value) for member in value}
    if isinstance(value, SimpleNamespace):
        return {name: repr(each) for name, each in vars(value).items()}
    if not isinstance(value, type):
        return {"": parameters(value)} if callable(value) else {}
    members = {}
    if inspect.isfunction(value.__init__):
        members[""] = [INHERITED] * (not _is_ours(value.__init__)) + (
            parameters(value) if "__signature__" in vars(value) else parameters(value.__init__)[1:]
        )
    for name in sorted({name for base in value.__mro__ if _is_ours(base) for name in vars(base)}):
        member = getattr(value, name, None)
        if not name.startswith("_") or name == "__call__":
            if isinstance(member, property):
                members[name] = "settable attribute" if member.fset else "attribute"
            elif inspect.isroutine(member) and callable(member):  # Not a cached property.
                members[name] = [INHERITED] * (not _is_ours(member)) + parameters(member)
            else:
                members[name] = "attribute"
        elif name.endswith("__") and inspect.isfunction(member) and name not in _NOT_INTERFACE:
            members[name] = "operator"
    return members


def flags(package):
    with (
        mock.patch.object(
            argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
        ) as parse,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module(package, run_name="__main__")
    return {
        flag: f"default {action.default!r}" + " required" * action.required
        for action in parse.call_args.args[0]._actions
        for flag in action.option_strings
    }


def public_objects():
    for package in PACKAGES:
        found = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
        for name in [package, *(each.name for each in found if "._" not in each.name)]:
            module = importlib.import_module(name)
            yield from ((f"{name}.{each}", getattr(module, each)) for each in module.__all__)
    from sparse3d.compat import _importer, install

    for library in LIBRARIES:
        install(library)
    for name, contents in sorted(_importer._ADAPTERS.modules.items()):
        module = importlib.import_module(name)
        yield name, module
        yield from ((f"{name}.{each}", getattr(module, each)) for each in sorted(contents))


def interface():
    """Descriptions by dotted name. An object's later names give its first name instead."""
    entries, first_names = {}, {}
    for name, value in list(public_objects()):
        first = first_names.setdefault(id(value), name)
        entries[name] = first if first != name and isinstance(value, type) else describe(value)
    return entries | {f"python -m {package}": flags(package) for package in PACKAGES[1:]}


def _by_kind(words):
    """The positional, keyword-only and starred parameters, and how many take no keyword."""
    unnamed = words.index("/") if "/" in words else 0
    words = [word for word in words if word not in ("/", INHERITED)]
    end = next((n for n, word in enumerate(words) if word.startswith("*")), len(words))
    stars = {word.count("*") for word in words[end:] if word.startswith("*") and word != "*"}
    return words[:end], [word for word in words[end:] if not word.startswith("*")], stars, unnamed


def accepts_old_calls(old, new):
    if isinstance(old, str) or isinstance(new, str):
        return new in (old, f"settable {old}")
    if INHERITED in old and INHERITED in new:
        return True
    (positional, keywords, stars, unnamed), now = _by_kind(old), _by_kind(new)
    added = now[0][len(positional) :]
    return (
        now[0][: len(positional)] == positional
        and not (added and 1 in stars)  # It would take the first of the caller's `*args`.
        and set(keywords) <= {*added, *now[1]}
        and all("=" in word or word in keywords for word in added + now[1])
        and stars <= now[2]
        and now[3] <= unnamed
    )


def breaks(released, current):
    """A line for each released name or member that is gone or has changed."""

    def members(entries, name):
        entry = entries[name]
        return entries[entry] if isinstance(entry, str) else entry

    for name in released:
        if name not in current:
            yield f"{name} is gone"
            continue
        now = members(current, name)
        for member, old in members(released, name).items():
            if member not in now:
                yield f"{name} has lost {member or 'its signature'}"
            elif not accepts_old_calls(old, now[member]):
                yield f"{name} {member}: {old} became {now[member]}"


def _as_json(entries):
    """One line for each member, so that a difference is easy to read."""

    def entry(value):
        if not value or isinstance(value, str):
            return json.dumps(value)
        lines = (f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in value.items())
        return "{\n" + ",\n".join(lines) + "\n}"

    return (
        "{\n" + ",\n".join(f'"{name}": {entry(each)}' for name, each in entries.items()) + "\n}\n"
    )


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(_as_json(interface()), encoding="utf-8")
