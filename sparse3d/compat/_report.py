"""The one line in which `sparse3d run` says what it replaced."""

import atexit
import os
import sys
from typing import Any

# What this process or an ancestor reports, so that workers do not repeat it.
_CLAIMED = "SPARSE3D_RUN_REPORTED"


class Report:
    """Collects names until `write`, an uncaught error or the end of the process."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._device: str | None = None
        # The id of the process with a line to write, so that a forked child does not write it too.
        self._owner: int | None = None
        self._is_hooked = False

    def replaced(self, name: str) -> None:
        if self._claim(name):
            self._names.append(name)

    def redirected(self, device: str) -> None:
        self._device = device
        self._claim(f"CUDA with {device}")

    def write(self, *unused: Any) -> None:
        if self._owner != os.getpid():
            return
        names, self._names, self._owner = self._names, [], None
        if not names and "torch.distributed.launcher" in sys.modules and "RANK" not in os.environ:
            return  # This is torchrun, whose first rank reports.
        facts = [f"replaced {', '.join(names)}"] if names else []
        facts += [f"redirected CUDA to {self._device}"] if self._device else []
        print(f"sparse3d: {'; '.join(facts)}", file=sys.stderr)

    def _claim(self, name: str) -> bool:
        claimed = os.environ.get(_CLAIMED, "").split(",")
        if name in claimed or os.environ.get("LOCAL_RANK", "0") not in ("0", "-1"):
            return False
        os.environ[_CLAIMED] = ",".join([*claimed, name])
        if self._owner != os.getpid():
            self._names, self._owner = [], os.getpid()
        if not self._is_hooked:
            self._hook_exits()
        return True

    def _hook_exits(self) -> None:
        self._is_hooked, show_error = True, sys.excepthook

        def write_first(*error: Any) -> None:
            self.write()
            show_error(*error)

        sys.excepthook = write_first
        atexit.register(self.write)
