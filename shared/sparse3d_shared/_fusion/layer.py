"""What a convolution layer of a fused model keeps between calls."""

from collections.abc import Callable, Hashable
from typing import Any, ClassVar

from .._backends.choice import Backend
from .._backends.fused_product import Epilogue, FrozenWeight
from .._core.framework import Array, Framework
from .._geometry.neighbours import NeighbourMap
from .folding import Weights


class Lesson:
    """What became of a layer's result in the example. It decides speed, and never a result.

    Args:
        steps: How many of norm, sum and activation are worth waiting for.
        joins: Whether a join of its channels with others is worth leaving uncopied.
    """

    is_learning = False

    def __init__(self, steps: int = 0, joins: bool = False) -> None:
        self.steps, self.joins = steps, joins

    def expects_more(self, steps: int) -> bool:
        return steps < self.steps

    def expects_join(self) -> bool:
        return self.joins

    def note_use(self, steps: int) -> None:
        """The result after this many steps was needed as an array."""

    def note_join(self, is_copied: bool) -> None:
        """A join was needed as one array, or was read in parts."""


class Learning(Lesson):
    """Accepts every step, and notes where each result was first needed."""

    is_learning = True

    def __init__(self) -> None:
        super().__init__()
        self._uses: set[int] = set()
        self._copies: set[bool] = set()

    def expects_more(self, steps: int) -> bool:
        self.steps = max(self.steps, steps)
        return True

    def expects_join(self) -> bool:
        return True

    def note_use(self, steps: int) -> None:
        self._uses.add(steps)

    def note_join(self, is_copied: bool) -> None:
        self._copies.add(is_copied)

    def learnt(self) -> Lesson:
        return Lesson(min([self.steps, *self._uses]), self._copies == {False})


class FusedLayer:
    """Stands in for a layer's `convolve`. A front end adds that call, and these operations."""

    framework: ClassVar[Framework]
    alias: ClassVar[Any]  # This and `stamp` are a `Watcher`'s.
    snapshot: ClassVar[Any]  # From an array, the same values, which no edit of it reaches.
    _rebuild: ClassVar[Any]  # A public function that calls the constructor.

    def __init__(self, steps: int = 0, joins: bool = False) -> None:
        self.lesson = Lesson(steps, joins)
        self.forget_weights()

    def __reduce__(self) -> Any:
        return self._rebuild, (self.lesson.steps, self.lesson.joins)

    def forget_weights(self) -> None:
        self._latest: tuple[Hashable, Weights, Any] | None = None

    def weights(
        self,
        weight: Array,
        bias: Array | None,
        dtype: Any,
        setting: Hashable,
        group: Callable[[], Array],
    ) -> Weights | None:
        """The frozen form of the parameters as they are now, or None if edits would go unseen.

        `group` checks them and gives the grouped weight, which may depend on `setting`.
        """
        if (stamp := self.stamp(weight, bias)) is None:
            return None
        key, latest = (stamp, dtype, setting), self._latest
        if latest is None or latest[0] != key:
            weights = Weights(type(self), group(), bias, dtype)
            latest = self._latest = key, weights, self.alias(weight)
        return latest[1]

    @staticmethod
    def stamp(*arrays: Array | None) -> Hashable:
        raise NotImplementedError

    @staticmethod
    def multiply(
        backend: Backend,
        sources: tuple[Array, ...],
        frozen: FrozenWeight,
        neighbours: NeighbourMap,
        epilogue: Epilogue,
        parameters: tuple[Array | None, ...],
    ) -> Array:
        """`multiply_fused`. `parameters` are the arrays that `frozen` was made from."""
        raise NotImplementedError
