"""Pickles of the spconv and TRELLIS adapters' layers from release 0.1.0 name this path."""

from ._geometry.kernel_geometry import KernelGeometry

Window = KernelGeometry
