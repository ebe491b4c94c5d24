"""What `importlib.metadata` finds for provided modules, which libraries ask before importing."""

import importlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ._registry import ADAPTERS

# transformers expects every module that it can find to belong to some distribution.
_OWNER = "sparse3d-adapters"


def distributions(context: Any, modules: Iterable[str]) -> list[Any]:
    """The answer to a search, given the modules that we provide.

    A helper package has no distribution of its own name, since it would be taken for complete.
    """
    names = [name for name in modules if "." not in name]
    wanted = (getattr(context, "name", None) or _OWNER).lower()
    if wanted.replace("_", "-") == _OWNER:
        return [_distribution(_OWNER, "0", names)] if names else []
    ours = {name for each in ADAPTERS.values() if not each.real_serves for name in each.triggers}
    for name in ours.intersection(names):
        if name.lower() == wanted:
            version = getattr(importlib.import_module(name), "__version__", None)
            return [_distribution(name, version, [name])] if version else []
    return []


def _distribution(name: str, version: str, modules: list[str]) -> Any:
    from importlib.metadata import Distribution  # Too slow for every start of Python.

    files = {"METADATA": f"Name: {name}\nVersion: {version}\n", "top_level.txt": "\n".join(modules)}

    class Provided(Distribution):
        def read_text(self, filename: str) -> str | None:
            return files.get(filename)

        def locate_file(self, path: Any) -> Any:
            return Path(__file__).parent / path

    return Provided()
