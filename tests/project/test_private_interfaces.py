"""What is private to a framework is used in one file of its front end."""

import ast

import pytest

from support.processes import ROOT

FRAMEWORKS = {"torch", "mlx"}
# Private members of their objects. A subclass's use of its base's hooks is not among them.
MEMBERS = {"_version", "_no_grad", "__dataclass_fields__", "__dataclass_params__"}


def private_uses(source):
    nodes, imported, paths = list(ast.walk(ast.parse(source))), {}, []
    for node in nodes:
        if isinstance(node, ast.Import):
            paths += [alias.name for alias in node.names]
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
            paths += names.values()
            imported |= names
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    for node in attributes:
        first, _, rest = ast.unparse(node).partition(".")
        if first in imported and rest.replace(".", "_").isidentifier():
            paths.append(f"{imported[first]}.{rest}")
    return {node.attr for node in attributes if node.attr in MEMBERS} | {
        path
        for path in paths
        if path.split(".")[0] in FRAMEWORKS
        and any(part[0] == "_" and not part.endswith("__") for part in path.split("."))
    }


@pytest.mark.parametrize("package", ["sparse3d", "sparse3d_mlx"])
def test_one_file_holds_them(package):
    files = (ROOT / package).rglob("*.py")
    uses = {file: private_uses(file.read_text(encoding="utf-8")) for file in files}
    assert uses.pop(ROOT / package / "_private.py")
    assert {file: found for file, found in uses.items() if found} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch._C.f()",
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch.autograd import forward_ad as ad; ad._current_level",
        "import mlx.core as mx; mx._secret",
        "x._version",
    ],
)
def test_each_way_of_reaching_one_is_found(source):
    assert private_uses(source)
