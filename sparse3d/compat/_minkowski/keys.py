"""The names of a manager's lists."""

from typing import Any

from sparse3d_shared._core.checks import Sizes

from .kernels import sizes_of


class CoordinateMapKey:
    """A tensor stride and a name, compared by value. From a number of columns, it is unset."""

    # Keeps the site lists of this name alive, if a manager made the key.
    _family: Any = None

    def __init__(self, tensor_stride: Any, string_id: str | None = None) -> None:
        self._value: tuple[Sizes, str] | None = None
        self._columns = tensor_stride if string_id is None else len(tensor_stride) + 1
        if string_id is not None:
            self.set_key(tensor_stride, string_id)

    @classmethod
    def _in_family(cls, stride: Sizes, name: str, family: Any) -> "CoordinateMapKey":
        key = cls(len(stride) + 1)
        key._value, key._family = (stride, name), family
        return key

    def _become(self, other: "CoordinateMapKey") -> None:
        self._value, self._family = other._value, other._family

    def set_key(self, tensor_stride: Any, string_id: str | None = None) -> None:
        if string_id is None:
            tensor_stride, string_id = tensor_stride
        self._value = sizes_of("tensor_stride", tensor_stride, self._columns - 1, 0), string_id

    def is_key_set(self) -> bool:
        return self._value is not None

    def get_coordinate_size(self) -> int:
        return self._columns

    def get_key(self) -> tuple[list[int], str]:
        if self._value is None:
            raise ValueError("This CoordinateMapKey is not set, so it names no coordinates.")
        return list(self._value[0]), self._value[1]

    def get_tensor_stride(self) -> list[int]:
        return self.get_key()[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateMapKey) and self._value == other._value

    def __hash__(self) -> int:
        return hash(self._value)

    def __repr__(self) -> str:
        return f"CoordinateMapKey{self.get_key() if self.is_key_set() else (self._columns,)}"
