"""Writing a file so that nobody ever finds half of it."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._core.checks import type_name

FilePath = str | os.PathLike[str]


def checked_path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a string or a Path, got {type_name(path)}.")
    return Path(path)


@contextlib.contextmanager
def draft_of(path: FilePath) -> Iterator[Path]:
    """An empty file beside `path`, which takes its place unless the block raises."""
    target = checked_path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder of {path} does not exist. Create it first.")
    try:
        draft.touch()
        # A writer such as safetensors may make a file that only its owner can read.
        mode = (target if target.is_file() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # Some network and object-store mounts refuse.
            draft.chmod(mode)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
