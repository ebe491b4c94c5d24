"""What `sparse3d tune` chooses for the backend: the width from which matmul beats the kernels."""

from typing import Literal

from ..tuning import Setting, Workload

DEFAULT_LIMIT = 256  # An estimate.
_LIMITS = (64, 128, 256, 512, 1024)
_PRODUCTS: tuple[Literal["gather", "weight"], ...] = ("gather", "weight")


def limit_name(product: str, dtype: str) -> str:
    """Names the most channels that the kernels take, on the narrower side of a group."""
    return f"widest kernel/{product}/{dtype}"


SETTINGS = [
    Setting(
        limit_name(product, dtype),
        DEFAULT_LIMIT,
        _LIMITS,
        # Each limit sends one more of these to the kernels. Wider layers have fewer voxels.
        [Workload(product, dtype, width, round(768 / width**0.5)) for width in _LIMITS[1:]],
    )
    for dtype in ("float32", "float16", "bfloat16")
    for product in _PRODUCTS
]
