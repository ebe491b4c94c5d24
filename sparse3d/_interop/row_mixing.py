"""Noticing where a model's own code moves rows by index, which could be from any distance."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from sparse3d_shared._core.listening import report_unbounded

_PACKAGES = ("sparse3d", "sparse3d_shared")
# Their arguments start with (input, dim, index, source).
_ALONG_A_DIM = {
    *("gather", "index_select", "index_add", "index_copy", "index_reduce"),
    *("scatter", "scatter_add", "scatter_reduce"),
}
# And these with (input, indices, values).
_BY_SUBSCRIPT = {"getitem", "setitem", "index_put"}


class RowMixing(TorchFunctionMode):
    """Reports a line of code once it has indexed rows of two different counts.

    One count could be the length of a table, which any row may look up.
    """

    is_row_count: Callable[[int], bool]

    def __init__(self) -> None:
        super().__init__()
        self._counts: dict[Any, set[int]] = defaultdict(set)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if name in _ALONG_A_DIM or name in _BY_SUBSCRIPT:
            self._note(_indexed_along_rows(name, args, kwargs))
        return func(*args, **kwargs)

    def _note(self, arrays: list[Any]) -> None:
        lengths = (len(each) for each in arrays if isinstance(each, torch.Tensor) and each.ndim)
        if (count := next(filter(self.is_row_count, lengths), None)) is None:
            return
        frame: Any = inspect.currentframe()
        while frame.f_globals is globals() or _package_of(frame) == "torch":
            frame = frame.f_back
        if _package_of(frame) not in _PACKAGES:
            counts = self._counts[frame.f_code, frame.f_lasti]
            counts.add(count)
            if len(counts) > 1:
                report_unbounded("moves rows by index, perhaps from far away")


def _indexed_along_rows(name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The array and what is written to it, if integers choose along its first axis."""
    array, selector = args[0] if args else kwargs["input"], args[1] if len(args) > 1 else None
    if name in _ALONG_A_DIM:
        dim = kwargs.get("dim", selector)
        is_along_rows = dim in (0, -array.ndim)
        return [array, *args[3:4], kwargs.get("src"), kwargs.get("source")] * is_along_rows
    first = selector[0] if isinstance(selector, (tuple, list)) and selector else selector
    is_index = isinstance(first, torch.Tensor) and first.dtype in (torch.int32, torch.int64)
    # `scores[arange(N), labels]` picks a channel of each row.
    is_picking = isinstance(selector, tuple) and sum(map(torch.is_tensor, selector)) > 1
    return [array, *args[2:3]] if is_index and not is_picking else []


def _package_of(frame: Any) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]
