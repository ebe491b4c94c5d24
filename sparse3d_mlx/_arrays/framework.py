"""MLX's side of the shared tensor logic."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import mlx.core as mx
import numpy as np

from sparse3d_shared._core.framework import Framework

from .bridge import from_numpy, to_numpy
from .moving_points import moving_points

# On a CPU, a matrix product adds its terms one by one. Longer ones are cut into such chains.
_CHAIN = 64


def on_cpu() -> bool:
    return mx.default_device().type == mx.cpu


class _Mlx(Framework):
    xp = mx
    array_type = mx.array
    array_name = "mlx.core.array"
    conversion = "mlx.core.array"

    def device(self, array: mx.array) -> Hashable:
        return "unified memory"

    def is_floating(self, array: mx.array) -> bool:
        return mx.issubdtype(array.dtype, mx.floating)

    def is_integer(self, array: mx.array) -> bool:
        return mx.issubdtype(array.dtype, mx.integer)

    def detached(self, array: mx.array) -> mx.array:
        return mx.stop_gradient(array)

    def may_need_gradient(self, array: mx.array) -> bool:
        return self.is_floating(array) and (array.itemsize < 8 or on_cpu())

    def with_derivatives(
        self,
        result: mx.array,
        change: Callable[[mx.array, mx.array], mx.array],
        points: mx.array,
        feats: mx.array,
    ) -> mx.array:
        shift = (points - mx.stop_gradient(points)).astype(self.widened(feats).dtype)
        return result + moving_points(change, result.shape, shift, feats)

    def has_float64(self, like: mx.array) -> bool:
        return on_cpu()

    def take(self, array: mx.array, rows: mx.array) -> mx.array:
        if array.size == 0 or rows.size == 0:  # MLX refuses some empty gathers.
            return array[:0].reshape((rows.size, *array.shape[1:]))
        return mx.take(array, rows, axis=0)

    def place(self, array: mx.array, rows: mx.array, count: int) -> mx.array:
        if count >= 2**31:
            raise ValueError(f"An MLX array holds under 2^31 rows, got {count}. Crop it first.")
        if array.size == 0:
            return self.zeros((count, *array.shape[1:]), array)
        if array.itemsize == 8 and not on_cpu():  # A GPU gathers 64-bit values but scatters none.
            ranks = super().place(mx.arange(1, len(array) + 1), rows, count)
            zeros = self.zeros((1, *array.shape[1:]), array)
            return self.take(mx.concatenate([zeros, array]), ranks)
        return super().place(array, rows, count)

    def shared(self, values: mx.array, like: mx.array) -> mx.array:
        if not self.is_floating(values):
            return values
        if self.is_floating(like) and like.itemsize > values.itemsize:
            values = values.astype(like.dtype)
        shape = np.broadcast_shapes(values.shape, like.shape)
        if shape == values.shape:
            return values
        sizes = (1,) * (len(shape) - values.ndim) + values.shape
        axes = tuple(axis for axis, size in enumerate(sizes) if size != shape[axis])

        @mx.custom_function
        def broadcast(values: mx.array) -> mx.array:
            return mx.broadcast_to(values, shape)

        @broadcast.vjp
        def pull_back(values: mx.array, grad: mx.array, _: mx.array) -> mx.array:
            sums = self.reduce("sum", self.widened(grad), axes)
            return sums.astype(values.dtype).reshape(values.shape)

        return cast(mx.array, broadcast(values))

    def attend(self, batches: Sequence[tuple[Any, ...]]) -> list[mx.array]:
        return [self._attend(*batch) for batch in batches]

    def _attend(self, q: mx.array, k: mx.array, v: mx.array, mask: mx.array | None) -> mx.array:
        dtype = q.dtype if q.dtype == k.dtype == v.dtype else None
        # Where MLX has no fused kernel, as on a CPU or in a backward pass, it keeps the scores in
        # the operands' dtype. They overflow float16.
        if on_cpu() or dtype == mx.float16:
            q, k, v = map(self.widened, (q, k, v))
        scale = q.shape[-1] ** -0.5
        if q.dtype == mx.float64:  # MLX would round the scale to float32.
            q, scale = q * from_numpy(np.array(scale)), 1.0
        if on_cpu() and max(q.shape[2], k.shape[2]) > 2 * _CHAIN:
            scores = self._product(q * scale, k.swapaxes(2, 3))
            scores = scores if mask is None else mx.where(mask, scores, -mx.inf)
            weights = mx.exp(scores - mx.stop_gradient(scores.max(3, keepdims=True)))
            out = self._product(weights, v) / self.reduce("sum", weights, (3,), True)
        else:
            out = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)
        return out if dtype is None else out.astype(dtype)

    def _product(self, left: mx.array, right: mx.array) -> mx.array:
        """`left @ right` for (B, H, M, K) and (B, H, K, N), summed in blocks like its gradients."""

        @mx.custom_function
        def product(left: mx.array, right: mx.array) -> mx.array:
            *batch, rows, terms = left.shape
            # Long enough that the partial sums never outgrow an operand.
            chain = max(_CHAIN, min(rows, right.shape[3]))
            count, whole = terms // chain, terms // chain * chain
            if count < 2:
                return left @ right
            lefts = left[..., :whole].reshape(*batch, rows, count, chain).swapaxes(2, 3)
            rights = right[:, :, :whole].reshape(*batch, count, chain, right.shape[3])
            total = self.reduce("sum", lefts @ rights, (2,))
            return total if whole == terms else total + left[..., whole:] @ right[:, :, whole:]

        @product.vjp
        def pull_back(primals: Sequence[mx.array], grad: mx.array, _: mx.array) -> list[mx.array]:
            left, right = (side.swapaxes(2, 3) for side in primals)
            grads = self._product(grad, right), self._product(left, grad)
            return [each.astype(side.dtype) for each, side in zip(grads, primals, strict=True)]

        return cast(mx.array, product(left, right))

    def to_plan(self, array: mx.array) -> np.ndarray:
        return to_numpy(array)

    def from_plan(self, array: np.ndarray, like: mx.array) -> mx.array:
        return from_numpy(array)


MLX = _Mlx()
