"""How operations say which voxels they read, so that a model can be run in tiles.

Only eager code may report: a compiler cannot trace the question of who listens.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Protocol


class Listener(Protocol):
    """`x` is an operation's input tensor, and `sites` its output's site set."""

    def note_kernel(self, x: Any, sites: Any, rule: Any, undoes: bool, is_onto: bool) -> None:
        """It read through the kernel of a `SiteRule`, or the other way if it `undoes` that."""

    def note_windows(self, x: Any, size: Sequence[int], shift: Sequence[int]) -> None:
        """Each voxel read all others in its window, `(coord + shift) // size`."""

    def note_collapse(self, x: Any, sites: Any, axis: int) -> None:
        """It read along the whole of an axis, and removed it."""

    def note_unbounded(self, action: str) -> None:
        """It may have read any voxel of a sample. `action` follows the layer's name in an error."""


listener: ContextVar[Listener | None] = ContextVar("sparse3d_listener", default=None)


def report_kernel(
    x: Any, sites: Any, rule: Any, undoes: bool = False, is_onto: bool = False
) -> None:
    if (listening := listener.get()) is not None:
        listening.note_kernel(x, sites, rule, undoes, is_onto)


def report_windows(x: Any, size: Sequence[int], shift: Sequence[int]) -> None:
    if (listening := listener.get()) is not None:
        listening.note_windows(x, size, shift)


def report_collapse(x: Any, sites: Any, axis: int) -> None:
    if (listening := listener.get()) is not None:
        listening.note_collapse(x, sites, axis)


def report_unbounded(action: str) -> None:
    if (listening := listener.get()) is not None:
        listening.note_unbounded(action)
