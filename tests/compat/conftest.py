import sys

import pytest
import torch

from sparse3d.compat import _importer


@pytest.fixture(autouse=True)
def fresh_imports(monkeypatch):
    """Each test starts with nothing installed and leaves nothing behind."""
    tables = _importer._ADAPTERS, _importer._MISSING_PARENTS

    def forget():
        for name, module in list(sys.modules.items()):
            provided = getattr(module, "__dict__", {}).get("__loader__") in tables
            if provided or name.startswith(("trellis", "pcdet", "det3d")):
                del sys.modules[name]

    forget()
    torch.manual_seed(0)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for finder in (*tables, _importer._ADJUSTER):
        monkeypatch.setattr(finder, "modules", {})
    monkeypatch.setattr(_importer._ADAPTERS, "versions", {})
    for variable in (
        "SPARSE_BACKEND",
        "SPARSE_CONV_BACKEND",
        "SPARSE_ATTN_BACKEND",
        "SPARSE_DEBUG",
    ):
        monkeypatch.delenv(variable, raising=False)
    yield
    forget()
