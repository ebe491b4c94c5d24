"""Write docs/reference.md from the docstrings: `python -m tools.layer_reference`."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import sparse3d

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
# By the module of `sparse3d` that defines them.
SECTIONS = {
    "_convolution": "Convolution",
    "_resampling": "Resampling",
    "_pooling": "Pooling",
    "_pointwise": "Pointwise layers",
    "_batch_norm": "Batch norm",
    "_norms": "Other norms",
    "_attention": "Attention",
    "transformer": "Transformer blocks, in `sparse3d.transformer`",
    "_sets": "Sets",
    "_points": "Points",
    "_composition": "Networks",
}
INTRODUCTION = """\
# Layer reference

`python -m tools.layer_reference` writes this page from the docstrings. In `sparse3d_mlx`, a class
has the prefix `Mlx` and a function `mlx_`, with the same arguments and parameter names."""


def public_objects() -> dict[str, Any]:
    modules = sparse3d, sparse3d.transformer
    return {name: getattr(module, name) for module in modules for name in module.__all__}


def render() -> str:
    parts, objects = [INTRODUCTION], public_objects()
    for module, title in SECTIONS.items():
        parts.append(f"## {title}")
        for name, value in objects.items():
            if getattr(value, "__module__", None) == f"sparse3d.{module}":
                parts += f"### {name}", _usage(name, value), _markdown(value.__doc__)
    return "\n\n".join(parts) + "\n"


def _usage(name: str, value: Any) -> str:
    lines = [_call(name, value)]
    if hasattr(value, "forward") and value.forward.__name__ == "forward":
        lines.append(_call("layer", value.forward))
    return "\n".join(["```text", *lines, "```"])


def _call(name: str, function: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    text = f"{name}{inspect.Signature(parameters)}".replace("'", '"')
    return textwrap.fill(text, 100, subsequent_indent="    ")


def _markdown(docstring: str) -> str:
    """A Google-style docstring, with its arguments as a list."""
    paragraphs = []
    for paragraph in inspect.cleandoc(docstring).split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        if heading == "Args:":
            items = re.sub(r"^(\w+):", r"- `\1`:", textwrap.dedent(body), flags=re.MULTILINE)
            paragraph = items.replace("\n    ", "\n  ")
        elif heading == "Returns:":
            paragraph = f"**Returns:** {textwrap.dedent(body)}"
        paragraphs.append(paragraph)
    # Outside code, the star of a shape such as (N, *C) would start emphasis.
    return re.sub(r"(`[^`]*`)|\*(?=C\b)", lambda m: m[1] or r"\*", "\n\n".join(paragraphs))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
