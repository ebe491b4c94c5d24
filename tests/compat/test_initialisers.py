"""The initialisers on a layer whose weight is in another library's layout."""

import importlib

import pytest

from sparse3d import kaiming_normal_
from sparse3d.compat import install


def test_trellis_on_its_spconv_backend_is_refused(monkeypatch):
    monkeypatch.setenv("SPARSE_CONV_BACKEND", "spconv")
    install("trellis2")
    layer = importlib.import_module("trellis2.modules.sparse").SparseConv3d(2, 2, 3)
    with pytest.raises(ValueError, match="reset_parameters"):
        kaiming_normal_(layer)
