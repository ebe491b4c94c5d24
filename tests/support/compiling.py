"""Compiling the Triton kernels for a card that is not there, through the real launchers.

It replaces Triton's driver, so it belongs in a process of its own.
"""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from sparse3d._triton import (
    epilogue,
    matrix_kernels,
    narrow_kernels,
    neighbour_search,
    pieces,
    planning,
    products,
    row_reduce,
    schedules,
)
from sparse3d._triton.cards import Card
from sparse3d._triton.tile_tuning import TileTuning
from sparse3d._triton.tiles import HALF_ROWS
from sparse3d_shared._backends.fused_product import Epilogue, FrozenWeight
from sparse3d_shared._core.plan_ops import HOST
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.neighbours import NeighbourTable
from sparse3d_shared._geometry.row_maps import RowMap
from sparse3d_shared._geometry.sites import SiteSet

FULL_SWEEP = os.environ.get("SPARSE3D_TEST_ALL_TILES") == "1"
RELEASE = triton.__version__.rpartition(".")[0]
CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"

# Triton's target, the bytes of shared memory that one program may have, and the matrix instruction.
TARGETS = {
    "sm_80": (("cuda", 80, 32), 163 * 1024, "mma.sync"),
    "sm_90": (("cuda", 90, 32), 227 * 1024, "wgmma.mma_async"),
    "sm_100": (("cuda", 100, 32), 227 * 1024, "tcgen05.mma"),
    "sm_120": (("cuda", 120, 32), 99 * 1024, "mma.sync"),
    "gfx942": (("hip", "gfx942", 64), 64 * 1024, "v_mfma"),
    "gfx1100": (("hip", "gfx1100", 32), 64 * 1024, "v_wmma"),
}


class AbsentCard:
    """While it is the latest one made, a launch compiles its kernel and runs nothing."""

    def __init__(self, architecture):
        target, self.shared_memory, self.matrix_instruction = TARGETS[architecture]
        self.card, self.compiled = Card(architecture, 100), []
        driver = SimpleNamespace(
            get_current_target=lambda: GPUTarget(*target),
            get_current_device=lambda: architecture,
            get_current_stream=lambda device: 0,
        )
        triton.runtime.driver.set_active(driver)
        self.tuning = TileTuning(self.card, architecture)
        products.tuning_of = lambda device: self.tuning

        def compile_only(kernel, grid):
            return lambda *args, **kwargs: self.compiled.append(
                kernel.warmup(*args, grid=grid, **kwargs)
            )

        JITFunction.__getitem__ = compile_only

    def plan(self, rows=3, axes=3):
        coords = np.zeros((rows, 1 + axes), np.int32)
        coords[:, 1] = np.arange(rows)[:: -1 if rows % 2 else 1] * rows
        index, geometry = SiteSet(HOST, coords).index, KernelGeometry.strided((3,) * axes, 2, 1)
        if axes != 3:
            neighbour_search.search(
                index, index, KernelGeometry.submanifold(geometry.kernel, 1, True)
            )
        planning.transposed(neighbour_search.search(index, index, geometry), rows)
        planning.coords(index.box, planning.keys(index.box, torch.from_numpy(coords)))
        planning.survey(torch.from_numpy(coords))
        planning.covering_keys(index.box, torch.from_numpy(coords), geometry)

    def forward(self, dtype, ins, outs, groups=1, rows=3):
        weight = torch.empty(groups, outs, 27, ins, dtype=dtype)
        feats, bias = weight.new_empty(rows, groups * ins), weight.new_empty(groups * outs)
        products.gather_multiply(feats, weight, bias, _table(rows), False)
        return self.compiled[-1]

    def fused(self, dtype, ins, outs, groups=1, rows=3, activation="relu"):
        """Of two sources, with about half the channels each."""
        weight, half = torch.empty(groups, outs, 27, ins, dtype=dtype), groups * ins // 2
        sources = weight.new_empty(rows, half), weight.new_empty(rows, groups * ins - half)
        frozen = FrozenWeight(weight, weight.new_empty(groups * outs))
        last_step = Epilogue(weight.new_empty(rows, groups * outs), activation, 0.1)
        products.fused_multiply(sources, frozen, _table(rows), False, last_step)
        return [each for each in self.compiled if each.name == "gather_multiply"][-1]

    def input_gradient(self, dtype, ins, outs, groups=1, rows=3):
        weight = torch.empty(groups, outs, 27, ins, dtype=dtype).swapaxes(1, 3)
        grad = weight.new_empty(rows, groups * outs)
        products.gather_multiply(grad, weight, None, _table(rows), True)
        return self.compiled[-1]

    def weight_gradient(self, dtype, ins, outs, groups=1, rows=3):
        grad, feats = (torch.empty(rows, groups * each, dtype=dtype) for each in (outs, ins))
        table = _table(rows)
        # No kernel runs to count the pairs, so every tap is said to have them all.
        pairs = schedules.pairs_of(table, grad.device)
        table.cache[schedules.Pairs] = pairs._replace(runs=(-(-rows // 128),) * 27)
        products.weight_gradient(grad, feats, table, groups)
        return [each for each in self.compiled if each.name == "weight_gradient"][-1]

    def reduce_rows(self, rows=3):
        picked, feats = RowMap.picking(HOST, np.arange(rows), rows), torch.empty(rows, 64).half()
        row_reduce.reduce_rows("max", picked, feats)
        row_reduce.reduce_rows("sum", picked.averaged(), feats)
        row_reduce.reduce_rows("tied", picked, feats, feats, feats)

    def other_kernels(self):
        products._rounded_to_tf32(torch.empty(1))
        for product in (self.forward, self.weight_gradient):
            product(torch.bfloat16, 1, 1, groups=64)
        self.weight_gradient(torch.float16, 256, 256, rows=1000)  # Enough for partial sums.
        self.fused(torch.bfloat16, 1, 1, groups=64, activation="silu")
        out = torch.empty(3, 16)
        epilogue.finish(out[None], out, Epilogue(out, "leaky_relu", 0.1))
        self.reduce_rows()


def defined_kernels():
    modules = (
        neighbour_search,
        planning,
        schedules,
        pieces,
        matrix_kernels,
        narrow_kernels,
        epilogue,
        row_reduce,
    )
    return {
        each.fn
        for module in modules
        for each in vars(module).values()
        if isinstance(each, JITFunction) and each.do_not_specialize
    }


def check_target(architecture):
    """Compile every kernel, and hold the matrix products to what makes them fast and launchable."""
    absent = AbsentCard(architecture)
    for axes in (1, 2, 3, 4) if FULL_SWEEP else (3, 4):
        absent.plan(axes=axes)
    matrix_products = absent.forward, absent.input_gradient, absent.weight_gradient, absent.fused
    # The widest half-precision tile has the most shared memory; the full sweep takes them all.
    cases = [(torch.float16, 256)]
    if FULL_SWEEP:
        cases += [(torch.float16, width) for width in (3, 16, 32, 64, 100, 128)]
        cases += [(torch.bfloat16, 256)]
    for dtype, width in cases:
        for product in matrix_products:
            kernel, case = product(dtype, width, width), (product.__name__, dtype, width)
            # Hopper's own instruction needs 64 rows, which narrow weight gradients lack.
            is_small = architecture == "sm_90" and kernel.name == "weight_gradient" and width < 64
            assert ("mma.sync" if is_small else absent.matrix_instruction) in assembly(kernel), case
            if absent.card.is_nvidia and width % 8 == 0:
                # A known limit, stated in docs/gpu.md.
                spills = (product, architecture, RELEASE) == (absent.fused, "sm_80", "3.2")
                assert spills or spilled_bytes(kernel) == 0, case
                buffers = re.findall(r"local_alloc.*memdesc<\d+x\d+x\d+xb?f16", kernel.asm["ttgir"])
                assert len(buffers) == 2, f"{case} does not prefetch both operands"

    for width in (32, 256) if FULL_SWEEP else ():
        with absent.tuning.trying(HALF_ROWS, 64):
            kernel = absent.forward(torch.float16, width, width)
        assert absent.matrix_instruction in assembly(kernel)

    for precision in ("highest", "high") if FULL_SWEEP else ("highest",):
        torch.set_float32_matmul_precision(precision)
        for product in (absent.forward, absent.weight_gradient):
            kernel = product(torch.float32, 256, 256)
            is_tf32 = precision == "high" and absent.card.has_tf32
            assert bool(re.search(r"\.tf32|_xf32", assembly(kernel))) == is_tf32
            # True float32 adds whole products, each of which starts from zero.
            assert is_tf32 or re.search(r"tt\.dot %\w+, %\w+, %cst", kernel.asm["ttir"])
    absent.other_kernels()

    for kernel in absent.compiled:
        assert kernel.metadata.shared <= absent.shared_memory, kernel.name
        assert "atomic" not in kernel.asm["ttir"], kernel.name
    assert defined_kernels() == {kernel.src.fn.fn for kernel in absent.compiled}

    before = {kernel.hash for kernel in absent.compiled}
    for rows in (1, 16, 4097, 20_000):
        absent.plan(rows)
        absent.reduce_rows(rows)
        for product in matrix_products:
            product(torch.float16, 256, 256, rows=rows)
    assert {kernel.hash for kernel in absent.compiled} == before, "a voxel count recompiled"


def _table(rows):
    return NeighbourTable(HOST, np.empty((rows, 27), np.int32), rows)


def assembly(kernel):
    return kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]


def spilled_bytes(kernel):
    """How much of each thread's registers overflows into memory."""
    if "cubin" not in kernel.asm:
        return int(re.search(r"ScratchSize: (\d+)", assembly(kernel))[1])
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [CUOBJDUMP, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])
