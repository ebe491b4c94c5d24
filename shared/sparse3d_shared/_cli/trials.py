"""Running a backend on a workload, and telling whether it was right."""

import numpy as np

from .._backends.choice import Backend, use_backend
from .._backends.tuning import Workload
from .._core.framework import Array
from .._geometry.kernel_geometry import KernelGeometry
from .._geometry.sites import SiteSet
from .devices import ONE_ROUNDING, Device
from .shells import sphere_shell


class Trial:
    """Its operands are -1, 0 and 1, whose sums are exact in float32 and in any order."""

    def __init__(self, device: Device, backend: Backend, workload: Workload) -> None:
        self._device, self._backend, self._workload = device, backend, workload
        self._is_tf32 = workload.dtype == "tf32"
        coords, width = sphere_shell(workload.resolution), workload.channels
        shapes = (len(coords), width), (len(coords), width), (1, width, 27, width)
        rng, framework = np.random.default_rng(0), device.framework
        exact = [device.array(rng.integers(-1, 2, shape, np.int8), "float32") for shape in shapes]
        with use_backend("portable"):
            portable = device.backend_for(exact[0])
        ops = framework.plan_ops(exact[0])
        sites = SiteSet(ops, ops.adopt(coords))
        self._table = sites.submanifold_map(KernelGeometry.submanifold(3), portable.search).table
        self._expected = self._products(portable, *exact)
        dtype = getattr(framework.xp, "float32" if self._is_tf32 else workload.dtype)
        self._operands = [framework.astype(each, dtype) for each in exact]

    def is_right(self) -> bool:
        xp, tolerance = self._device.framework.xp, ONE_ROUNDING.get(self._workload.dtype, 0.0)
        with self._device.allowing_tf32(self._is_tf32):
            results = self._run()
        return all(
            actual.shape == expected.shape
            and bool((xp.abs(actual - expected) <= tolerance * xp.abs(expected)).all())
            for actual, expected in zip(results, self._expected, strict=True)
        )

    def seconds(self) -> float:
        with self._device.allowing_tf32(self._is_tf32):
            return self._device.seconds(self._run)

    def _run(self) -> list[Array]:
        return self._products(self._backend, *self._operands)

    def _products(self, backend: Backend, feats: Array, grad: Array, weight: Array) -> list[Array]:
        if self._workload.product == "weight":
            return [backend.weight_gradient(grad, feats, self._table, 1)]
        return [
            backend.gather_multiply(feats, weight, None, self._table, False),
            backend.gather_multiply(grad, weight.swapaxes(1, 3), None, self._table, True),
        ]
