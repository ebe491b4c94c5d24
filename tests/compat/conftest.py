import sys

import pytest
import torch

from sparse3d.compat import _importer


@pytest.fixture(autouse=True)
def fresh_imports(monkeypatch):
    """Each test starts with nothing installed and leaves nothing behind."""

    def forget():
        for name in [name for name in sys.modules if name.startswith(("trellis", "flex_gemm"))]:
            del sys.modules[name]

    forget()
    torch.manual_seed(0)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for finder in (_importer._ADAPTERS, _importer._MISSING_PARENTS):
        monkeypatch.setattr(finder, "modules", {})
    for variable in (
        "SPARSE_BACKEND",
        "SPARSE_CONV_BACKEND",
        "SPARSE_ATTN_BACKEND",
        "SPARSE_DEBUG",
    ):
        monkeypatch.delenv(variable, raising=False)
    yield
    forget()
