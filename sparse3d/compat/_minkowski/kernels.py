"""A kernel's shape: as models describe it, and as our planners take it."""

import functools
from typing import Any, NamedTuple

import torch

from sparse3d_shared._core.checks import INT32_MIN, MAX_TAPS, Sizes, checked_int, checked_sizes
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry, tap_count

from .options import RegionType


def convert_to_int_list(arg: Any, dimension: int) -> list[int]:
    """An int for each axis. Configurations hold them as whole floats and in lists of their own."""
    arg = arg.tolist() if hasattr(arg, "tolist") else arg
    values = list(arg) if hasattr(arg, "__len__") else [arg] * dimension
    values = [each.item() if hasattr(each, "item") else each for each in values]
    values = [int(n) if isinstance(n, (float, bool)) and n % 1 == 0 else n for n in values]
    return list(checked_sizes("A size or stride", values, dimension, INT32_MIN))


def convert_to_int_tensor(arg: Any, dimension: int) -> torch.Tensor:
    return torch.tensor(convert_to_int_list(arg, dimension), dtype=torch.int32)


def sizes_of(name: str, value: Any, dimension: int, minimum: int = 1) -> Sizes:
    return checked_sizes(name, convert_to_int_list(value, dimension), dimension, minimum)


class Window(NamedTuple):
    """A checked kernel, with its axes in MinkowskiEngine's order."""

    size: Sizes
    stride: Sizes
    dilation: Sizes
    is_cross: bool

    @property
    def is_whole_cell(self) -> bool:
        """Whether pooling takes the cell that holds each input, in place of a centred window."""
        return self.size == self.stride

    @property
    def taps(self) -> int:
        return tap_count(self.size, self.is_cross)

    def check_taps(self) -> None:
        if self.taps > MAX_TAPS:
            raise ValueError(
                f"kernel_size {self.size} has {self.taps} taps; the limit is {MAX_TAPS}."
            )


class KernelGenerator:
    """A kernel's size, stride, dilation and region. It overrides those of the layer it is given."""

    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: torch.Tensor | None = None,
        expand_coordinates: bool = False,
        axis_types: Any = None,
        dimension: Any = -1,
    ) -> None:
        self.dimension = checked_int("dimension", dimension)
        self.kernel_size = list(sizes_of("kernel_size", kernel_size, dimension))
        self.kernel_stride = list(sizes_of("stride", stride, dimension))
        self.kernel_dilation = list(sizes_of("dilation", dilation, dimension))
        self.region_type = RegionType(region_type)
        has_offsets = region_offsets is not None and len(region_offsets) > 0
        is_hybrid = axis_types is not None and self.region_type == RegionType.HYPER_CUBE
        if has_offsets or is_hybrid or self.region_type == RegionType.CUSTOM:
            raise NotImplementedError(
                "sparse3d does not provide custom or hybrid kernels (region_offsets, axis_types), "
                "which MinkowskiEngine 0.5 refuses too. Use HYPER_CUBE or HYPER_CROSS."
            )
        self.region_offsets = torch.empty(0, dtype=torch.int32)
        self.axis_types = axis_types
        self.expand_coordinates = expand_coordinates
        window = window_of(self)
        self.kernel_volume = window.taps
        self.requires_strided_coordinates = max(window.stride) == 1  # Misnamed there too.

    def get_kernel(
        self, tensor_stride: Any, is_transpose: bool
    ) -> tuple[RegionType, torch.Tensor, int]:
        """The region, its offsets and its taps. Only a custom region would need the arguments."""
        return self.region_type, self.region_offsets, self.kernel_volume

    def __repr__(self) -> str:
        return f"KernelGenerator({describe(self)}, dimension={self.dimension})"


def describe(generator: KernelGenerator) -> str:
    return (
        f"kernel_size={generator.kernel_size}, stride={generator.kernel_stride}, "
        f"dilation={generator.kernel_dilation}, region_type={generator.region_type.name}"
    )


def generator_for(
    given: KernelGenerator | None, size: Any, stride: Any, dilation: Any, dimension: Any
) -> KernelGenerator:
    """A layer's generator: the one given, or else one made from the other arguments."""
    checked_int("dimension", dimension)
    if given is None:
        return KernelGenerator(size, stride, dilation, dimension=dimension)
    if given.dimension != dimension:
        raise ValueError(
            f"kernel_generator has dimension {given.dimension}, but the layer has {dimension}."
        )
    return given


def window_of(generator: KernelGenerator) -> Window:
    """Read at every call, since a model may assign a generator's settings at any time."""
    return _checked_window(
        tuple(generator.kernel_size),
        tuple(generator.kernel_stride),
        tuple(generator.kernel_dilation),
        generator.region_type == RegionType.HYPER_CROSS,
        generator.dimension,
    )


@functools.lru_cache(1024)
def _checked_window(size: Sizes, stride: Sizes, dilation: Sizes, is_cross: bool, D: int) -> Window:
    size = sizes_of("kernel_size", size, D)
    if is_cross and not all(each % 2 for each in size):
        raise ValueError(f"HYPER_CROSS needs a centre, so an odd kernel_size; got {size}.")
    return Window(size, sizes_of("stride", stride, D), sizes_of("dilation", dilation, D), is_cross)


@functools.lru_cache(1024)
def geometry_of(window: Window, step: Sizes, read_unit: Sizes, unit: Sizes) -> KernelGeometry:
    """The window, with taps `step` apart, from sites in `unit`s to those in `read_unit`s.

    The axes are reversed, as in a `SiteList`. `read_unit` must divide the other two.
    """
    axes = []
    for size, dilation, apart, fine, coarse in zip(
        window.size, window.dilation, step, read_unit, unit, strict=True
    ):
        spacing = dilation * apart // fine
        axes.append((size, coarse // fine, size // 2 * spacing if size % 2 else 0, spacing))
    kernel, stride, padding, spacings = zip(*reversed(axes), strict=True)
    return KernelGeometry(kernel, stride, padding, spacings, window.is_cross)


@functools.lru_cache(1024)
def tap_order(window: Window) -> tuple[int, ...] | None:
    """MinkowskiEngine's tap for each of ours; None for a cube, where they are the same."""
    if not window.is_cross:
        return None
    centre = [size // 2 for size in window.size]
    theirs = [centre]
    for axis, radius in enumerate(centre):
        shifts = [*range(1, radius + 1), *range(-radius, 0)]
        theirs += [[*centre[:axis], radius + shift, *centre[axis + 1 :]] for shift in shifts]
    return tuple(sorted(range(len(theirs)), key=lambda tap: theirs[tap][::-1]))
