"""Rows of features split into samples: the logic behind both frameworks' classes."""

import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from .._core.checks import check_row_count, type_name
from .._core.framework import A, Array, Framework, cached_array
from .._core.listening import report_unbounded
from .._core.plan_ops import inverse_permutation
from .._core.tracing import untraced
from .._geometry.samples import Samples, chosen_samples, layout_from_lengths, sample_of_rows
from .sample_math import (
    checked_axes,
    pad_samples,
    reduce_feats,
    split_samples,
    spread_over_rows,
    take_repeatedly,
)
from .storage import FORMAT, check_format

Self = TypeVar("Self", bound="VarLenBase[Any]")
Dims = int | Sequence[int] | None


def _reflected(op: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda left, right: op(right, left)


class VarLenBase(Generic[A]):
    _framework: ClassVar[Framework]
    __array_ufunc__ = None  # Makes NumPy scalars on the left defer to the reflected operators.

    def __init__(self, feats: A, layout: Sequence[slice] | None = None) -> None:
        self._check_feats(feats)
        self._feats: Array = feats
        rows = feats.shape[0]
        self._own_samples = Samples([rows]) if layout is None else Samples.from_layout(layout, rows)

    @staticmethod
    def layout_from_seqlen(lengths: Any) -> list[slice]:
        """Consecutive slices of these lengths."""
        return layout_from_lengths(lengths)

    @classmethod
    def from_tensor_list(cls: type[Self], tensors: Sequence[A]) -> Self:
        """A batch with one sample for each (n, *C) array."""
        feats = cls._join_feats("tensors", tensors, 0)
        return cls(feats, layout_from_lengths([tensor.shape[0] for tensor in tensors]))

    @untraced
    def to_tensor_list(self) -> Any:
        """Each sample's features."""
        return split_samples(self._framework, self._feats, self._samples)

    @property
    def feats(self) -> A:
        """The (N, *C) features."""
        return self._feats

    @feats.setter
    def feats(self, feats: A) -> None:
        self._check_feats(feats)
        self._feats = feats

    @property
    def shape(self) -> tuple[int, ...]:
        """(B, *C)."""
        return (len(self), *self._feats.shape[1:])

    @property
    def ndim(self) -> int:
        """The number of axes of `feats`."""
        return self._feats.ndim

    def dim(self) -> int:
        """`ndim`."""
        return self.ndim

    @property
    def dtype(self) -> Any:
        """That of `feats`."""
        return self._feats.dtype

    @property
    def device(self) -> Any:
        """That of `feats`."""
        return self._framework.device(self._feats)

    @property
    @untraced
    def layout(self) -> list[slice]:
        """Each sample's rows."""
        samples = self._samples
        samples.require_grouped("layout")
        return layout_from_lengths(samples.lengths)

    @property
    @untraced
    def seqlen(self) -> A:
        """The (B,) int64 row counts."""
        samples = self._samples
        return self._cached(samples, "seqlen", lambda: np.array(samples.lengths, np.int64))

    @property
    @untraced
    def cum_seqlen(self) -> A:
        """The (B + 1,) int64 row offsets."""
        samples = self._samples
        samples.require_grouped("cum_seqlen")
        return self._cached(samples, "cum_seqlen", lambda: np.array(samples.offsets, np.int64))

    @property
    @untraced
    def batch_broadcast_map(self) -> A:
        """The (N,) int64 sample of each row."""
        samples = self._samples

        def build() -> Any:
            grouped = samples.ops.adopt(sample_of_rows(samples.lengths))
            if samples.order is None:
                return grouped
            return grouped[inverse_permutation(samples.ops, samples.order)]

        return self._cached(samples, "sample of rows", build)

    batch_boardcast_map = batch_broadcast_map  # TRELLIS's spelling.

    def replace(self: Self, feats: A) -> Self:
        """New features on the same structure, sharing its caches."""
        self._check_feats(feats)
        if feats.shape[0] != self._feats.shape[0]:
            raise ValueError(
                f"feats must keep the tensor's {self._feats.shape[0]} rows, got shape "
                f"{tuple(feats.shape)}. Build a new tensor to change the rows."
            )
        return self._with_feats(feats)

    def reshape(self: Self, *shape: Any) -> Self:
        """Reshape each row's features."""
        if len(shape) == 1 and isinstance(shape[0], (tuple, list)):
            shape = tuple(shape[0])
        try:
            # Resolved on one row, since -1 is ambiguous when there are none.
            sizes = np.broadcast_to(0, tuple(self._feats.shape[1:])).reshape(shape).shape
        except ValueError:
            raise ValueError(
                f"Cannot reshape rows of shape {tuple(self._feats.shape[1:])} to {shape}. "
                "Give the shape of one row, without the row count."
            ) from None
        return self._with_feats(self._feats.reshape((self._feats.shape[0], *sizes)))

    def unbind(self: Self, dim: int) -> list[Self]:
        """The samples for `dim` 0; otherwise the slices of the features along `dim`."""
        (axis,) = checked_axes(dim, self.ndim)
        if axis == 0:
            return [self[sample] for sample in range(len(self))]
        return [
            self._with_feats(part) for part in self._framework.xp.moveaxis(self._feats, axis, 0)
        ]

    @untraced
    def reduce(self, op: str, dim: Dims = None, keepdim: bool = False) -> A:
        """The "sum", "mean", "prod" or population "std" over axes of `feats`.

        With `dim` None or including 0, reduces `feats` as it is. Otherwise reduces those axes and
        each sample's rows, leaving B leading. The mean and std of no rows are 0.
        """
        report_unbounded(f"takes the {op} of a whole sample")
        return reduce_feats(self._framework, self._feats, lambda: self._samples, op, dim, keepdim)

    def sum(self, dim: Dims = None, keepdim: bool = False) -> A:
        """`reduce` by "sum"."""
        return self.reduce("sum", dim, keepdim)

    def mean(self, dim: Dims = None, keepdim: bool = False) -> A:
        """`reduce` by "mean"."""
        return self.reduce("mean", dim, keepdim)

    def prod(self, dim: Dims = None, keepdim: bool = False) -> A:
        """`reduce` by "prod"."""
        return self.reduce("prod", dim, keepdim)

    def std(self, dim: Dims = None, keepdim: bool = False) -> A:
        """`reduce` by "std"."""
        return self.reduce("std", dim, keepdim)

    @untraced
    def to_dense(self, max_length: int | None = None) -> Any:
        """Zero-padded (B, L, *C) features and a (B, L) mask. Longer samples are cut."""
        return pad_samples(self._framework, self._feats, self._samples, max_length)

    @untraced
    def __len__(self) -> int:
        """The number of samples, not of rows."""
        return len(self._samples)

    def __iter__(self: Self) -> Iterator[Self]:
        """Each sample, as a batch of one."""
        return (self[sample] for sample in range(len(self)))

    @untraced
    def __getitem__(self: Self, index: Any) -> Self:
        """Select samples by int, slice, list, mask or integer array. Always returns a batch."""
        framework, samples = self._framework, self._samples
        chosen = chosen_samples(index, len(samples))
        rows = samples.rows_of(chosen)
        operands = self._feats, framework.from_plan(rows, self._feats)
        is_distinct = len(set(chosen)) == len(chosen)
        feats = framework.take(*operands) if is_distinct else take_repeatedly(framework, *operands)
        return self._selection(feats, rows, [samples.lengths[sample] for sample in chosen])

    def __neg__(self: Self) -> Self:
        return self._with_feats(-self._feats)

    def __abs__(self: Self) -> Self:
        return self._with_feats(abs(self._feats))

    def __add__(self: Self, other: Any) -> Self:
        """Add a number, a tensor on the same rows, or an array per sample or per row."""
        return self._combine(other, operator.add)

    def __radd__(self: Self, other: Any) -> Self:
        return self._combine(other, _reflected(operator.add))

    def __sub__(self: Self, other: Any) -> Self:
        return self._combine(other, operator.sub)

    def __rsub__(self: Self, other: Any) -> Self:
        return self._combine(other, _reflected(operator.sub))

    def __mul__(self: Self, other: Any) -> Self:
        return self._combine(other, operator.mul)

    def __rmul__(self: Self, other: Any) -> Self:
        return self._combine(other, _reflected(operator.mul))

    def __truediv__(self: Self, other: Any) -> Self:
        return self._combine(other, operator.truediv)

    def __rtruediv__(self: Self, other: Any) -> Self:
        return self._combine(other, _reflected(operator.truediv))

    def __pow__(self: Self, other: Any) -> Self:
        return self._combine(other, operator.pow)

    def __rpow__(self: Self, other: Any) -> Self:
        return self._combine(other, _reflected(operator.pow))

    def __repr__(self) -> str:
        rows, *channels = self._feats.shape
        return (
            f"{type(self).__name__}(rows={rows}, channels={tuple(channels)}, "
            f"dtype={self.dtype}, device={self.device})"
        )

    def __copy__(self: Self) -> Self:
        return self._with_feats(self._feats)

    def __getstate__(self) -> dict[str, Any]:
        return {"format": FORMAT, "feats": self._feats, "lengths": self._samples.lengths}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state)
        VarLenBase.__init__(self, state["feats"], layout_from_lengths(state["lengths"]))

    @property
    def _samples(self) -> Samples:
        if self._own_samples.offsets[-1] != self._feats.shape[0]:
            raise ValueError(
                f"feats has {self._feats.shape[0]} rows but the layout covers "
                f"{self._own_samples.offsets[-1]}. Build a new tensor to change the rows."
            )
        return self._own_samples

    def _cached(self, owner: Any, name: str, build: Callable[[], Any]) -> Array:
        return cached_array(self._framework, owner, name, self._feats, build)

    def _with_feats(self: Self, feats: Array) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        twin._feats = feats
        return twin

    def _captured(self: Self) -> Self:
        """This tensor as it is now, which no later assignment or edit of coords reaches."""
        return self._with_feats(self._feats)

    def _transferred(self: Self, feats: Array) -> Self:
        """A copy of this tensor around `feats`, which may be on another device."""
        return self._with_feats(feats)

    def _selection(self: Self, feats: Array, rows: Any, lengths: list[int]) -> Self:
        """The tensor of `feats`, which are this one's `rows`, in samples of these lengths."""
        return type(self)(feats, layout_from_lengths(lengths))

    @untraced
    def _aligned(self: Self, other: "VarLenBase") -> Self:
        """The structure for a row-by-row result of both, or an error if their rows differ."""
        ours, theirs = self._samples, other._samples
        if ours is not theirs:
            for samples in (ours, theirs):
                samples.require_grouped("Combining tensors of different kinds")
            if ours.lengths != theirs.lengths:
                raise ValueError(
                    "Tensors combined row by row need equal layouts, got sample lengths "
                    f"{ours.lengths[:8]} and {theirs.lengths[:8]}. Use x.feats for plain arrays."
                )
        return self

    def _combine(self, other: Any, op: Callable[[Any, Any], Any]) -> Any:
        if isinstance(other, (numbers.Number, np.generic)):
            scalar = other.item() if isinstance(other, np.generic) else other
            return self._with_feats(op(self._feats, scalar))
        self._check_operand(other)
        structure = self._aligned(other) if isinstance(other, VarLenBase) else self
        return structure._with_feats(op(self._feats, self._operand(other)))

    def _check_operand(self, other: Any) -> None:
        values = other._feats if isinstance(other, VarLenBase) else other
        self._framework.check_array("The other operand", values)
        if values.ndim:
            self._framework.check_same_device("The other operand", values, "feats", self._feats)

    def _operand(self, other: Any) -> Array:
        """An array, or a tensor on these rows, as an array that broadcasts against `feats`."""
        if not isinstance(other, VarLenBase):
            return self._per_row(other, False)
        values = other._feats
        return values if values.shape == self._feats.shape else self._per_row(values, True)

    @untraced
    def _per_row(self, values: Array, is_batch: bool) -> Array:
        """An operand made to broadcast against `feats`."""
        feats = self._feats
        if not is_batch and values.ndim == feats.ndim and values.shape[0] != 1:
            shape = self.shape
            if _broadcast(values.shape, shape) == shape:
                return spread_over_rows(self._framework, values, self._samples, feats)
        result_shape = _broadcast(values.shape, feats.shape)
        keeps_rows = result_shape is not None and result_shape[0] == feats.shape[0]
        if not keeps_rows or values.ndim > feats.ndim or (is_batch and values.ndim < feats.ndim):
            raise ValueError(
                f"An operand of shape {tuple(values.shape)} fits neither the tensor's shape "
                f"{tuple(self.shape)} nor its feats {tuple(feats.shape)}. Reshape it to one."
            )
        return self._framework.shared(values, feats)

    def _check_channels(self, axis: int, channels: int) -> None:
        shape = tuple(self._feats.shape)
        if len(shape) < 2 or shape[axis] != channels:
            raise ValueError(
                f"The layer takes {channels} channels on axis {axis} of feats, got shape {shape}."
            )

    @classmethod
    def _check_feats(cls, feats: Any, name: str = "feats") -> None:
        cls._framework.check_array(name, feats)
        if feats.ndim == 0:
            raise ValueError(f"{name} must have shape (N, *C), got a scalar.")
        check_row_count(name, feats.shape[0])

    @classmethod
    def _join_feats(cls, name: str, parts: Sequence[Array], axis: int) -> Array:
        if len(parts) == 0:
            raise ValueError(f"{name} must hold at least one item, got none.")
        for number, part in enumerate(parts):
            cls._check_feats(part, f"{name}[{number}]")
            cls._framework.check_same_device(f"{name}[{number}]", part, f"{name}[0]", parts[0])
        others = [(part.ndim, *part.shape[:axis], *part.shape[axis + 1 :]) for part in parts]
        if any(other != others[0] for other in others):
            raise ValueError(
                f"The features in {name} may differ only along axis {axis}, got shapes "
                f"{[tuple(part.shape) for part in parts]}."
            )
        return cls._framework.xp.concatenate(list(parts), axis=axis)

    @classmethod
    def _check_instance(cls, name: str, value: Any) -> None:
        if not isinstance(value, cls):
            raise TypeError(
                f"{name} must be a {cls.__module__}.{cls.__name__}, got {type_name(value)}. "
                "Build one from the framework's own arrays."
            )

    @classmethod
    def _cat(cls: type[Self], inputs: Sequence[Self], dim: int) -> Self:
        inputs = list(inputs)
        for tensor in inputs:
            cls._check_instance("Each input", tensor)
        (axis,) = checked_axes(dim, inputs[0].ndim) if inputs else (0,)
        if axis == 0:
            feats = cls._join_feats("inputs", [tensor._feats for tensor in inputs], 0)
            return inputs[0]._join_batches(inputs, feats)
        structure = inputs[0]
        for tensor in inputs[1:]:
            cls._framework.check_same_device(
                "An input", tensor._feats, "the first", structure._feats
            )
            structure = structure._aligned(tensor)
        feats = cls._join_feats("inputs", [tensor._feats for tensor in inputs], axis)
        return structure._with_feats(feats)

    @untraced
    def _join_batches(self: Self, inputs: Sequence[Self], feats: Array) -> Self:
        for tensor in inputs:
            tensor._samples.require_grouped("Joining tensors of different kinds")
        lengths = [length for tensor in inputs for length in tensor._samples.lengths]
        return type(self)(feats, layout_from_lengths(lengths))


def feats_of(x: Any) -> Array:
    """The array of an argument that may be a batch of rows or a dense array."""
    return x.feats if isinstance(x, VarLenBase) else x


def like(x: Any, feats: Array) -> Any:
    """`feats` as the same kind of argument as `x`."""
    return x.replace(feats) if isinstance(x, VarLenBase) else feats


def _broadcast(left: Sequence[int], right: Sequence[int]) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(tuple(left), tuple(right))
    except ValueError:
        return None
