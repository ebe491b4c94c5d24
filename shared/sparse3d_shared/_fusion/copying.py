"""A deep copy of a model whose closures follow it."""

import copy
import gc
from types import CellType, FunctionType, ModuleType
from typing import Any


def copy_with_closures(model: Any, kinds: tuple[type, ...]) -> Any:
    """`deepcopy` shares functions, so `lambda x: self.norm(x)` would still run the original.

    Args:
        model: What to copy.
        kinds: The classes of modules and arrays. A closure's other variables stay shared.
    """
    parts, functions = _reachable(model)
    owned = {id(part) for part in parts if isinstance(part, kinds)}
    memo: dict[int, Any] = {}
    moved: list[tuple[CellType, Any]] = []
    for function in functions:
        _rebind(function, owned, memo, moved)
    twin = copy.deepcopy(model, memo)
    for cell, value in moved:
        cell.cell_contents = memo.get(id(value), value)
    return twin


def _rebind(
    function: FunctionType, owned: set[int], memo: dict[int, Any], moved: list[tuple[CellType, Any]]
) -> None:
    """Put a twin in `memo` if it needs one. Each empty cell goes in `moved`, with its old value."""
    if id(function) in memo:
        return
    memo[id(function)] = function  # It may close over itself.
    cells, before = list(function.__closure__ or ()), len(moved)
    for number, cell in enumerate(cells):
        for value in gc.get_referents(cell):  # None, if the cell is empty.
            if isinstance(value, FunctionType):
                _rebind(value, owned, memo, moved)
            if id(value) in owned or value is function or memo.get(id(value), value) is not value:
                cells[number] = CellType()
                moved.append((cells[number], value))
    if len(moved) > before:
        memo[id(function)] = _with_cells(function, tuple(cells))


def _reachable(model: Any) -> tuple[list[Any], list[FunctionType]]:
    """The objects that a deep copy may reach, and the functions at which it stops."""
    parts, functions, seen, waiting = [], [], set(), [model]
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, (type, ModuleType)):
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):
            functions.append(value)
        else:
            parts.append(value)
            waiting += gc.get_referents(value)
    return parts, functions


def _with_cells(function: FunctionType, cells: tuple[CellType, ...]) -> FunctionType:
    code, name = function.__code__, function.__name__
    twin = FunctionType(code, function.__globals__, name, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin
