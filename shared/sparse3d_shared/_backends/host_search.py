"""Neighbour search on the host, for backends whose products run elsewhere."""

import numpy as np

from .._geometry.kernel_geometry import KernelGeometry
from .._geometry.keys import SiteIndex
from .._geometry.neighbours import search_sorted
from .choice import BackendBroken, forced_backend
from .cpu import load_kernels
from .cpu.threads import Threads, default_thread_count


def search_on_host(sources: SiteIndex, targets: SiteIndex, geometry: KernelGeometry) -> np.ndarray:
    """Numba's search, or NumPy's if Numba does not load or `portable` is forced."""
    if forced_backend() == "portable":
        return search_sorted(sources, targets, geometry)
    try:
        kernels = load_kernels()
    except BackendBroken:
        return search_sorted(sources, targets, geometry)
    return kernels.search(Threads(default_thread_count), sources, targets, geometry)
