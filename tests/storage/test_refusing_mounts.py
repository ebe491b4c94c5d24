"""Saving to file systems that lack some of POSIX, as network and object-store mounts do."""

import errno
import os

import pytest

from support.adapting import function


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOTSUP, errno.ENOSYS])
def test_a_file_is_saved_where_chmod_is_refused(fe, tmp_path, monkeypatch, code):
    save, load = (function(fe, "checkpoint", name) for name in ("save_tensor", "load_tensor"))
    refused = []

    def refuse(path, *args, **kwargs):
        refused.append(path)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(type(tmp_path), "chmod", refuse)
    for value in (1, 2):
        save(fe.sparse([value], [[0, 0, 0, 0]]), tmp_path / "x")
        assert fe.list(load(tmp_path / "x")) == [value]
    assert len(refused) == 2 and os.listdir(tmp_path) == ["x"]
