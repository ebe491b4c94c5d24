"""The CPU kernels, compiled for CPUs that this machine need not have. The code is read, not run.

SPARSE3D_TEST_ALL_KERNELS=1 compiles every kernel in every precision for every target.
"""

import json
import os
import re

import pytest

from support.cross_compiling import kernel_builders
from support.processes import run_python

# Triple, CPU and features. On macOS, LLVM reports no features and goes by the CPU's name.
TARGETS = {
    "apple": ("arm64-apple-darwin23.0.0", "apple-m1", ""),
    "linux-arm": ("aarch64-unknown-linux-gnu", "neoverse-n1", "+fp-armv8,+lse,+neon"),
    "baseline-x86": ("x86_64-unknown-linux-gnu", "x86-64", ""),
}
PRODUCTS = ("gather_multiply", "weight_gradient")
ALL_KERNELS = [
    *(f"search {axes}d" for axes in (1, 2, 3, 4)),
    *(f"{name} {precision}" for name in ("pack", "sum") for precision in ("float32", "float64")),
    *(
        kernel
        for precision in ("float16", "bfloat16", "float32", "float64")
        for kernel in (
            *(f"{name} {precision}" for name in (*PRODUCTS, "depthwise", "depthwise_gradient")),
            *(f"reduce_rows {precision} {op}" for op in ("sum", "max", "weighted", "tied")),
            *(f"norm {precision} {kind}" for kind in ("batch", "layer")),
        )
    ),
]
KERNELS = {
    "apple": [
        "search 3d",
        "pack float32",
        "sum float32",
        "gather_multiply float32",
        "weight_gradient float16",
        "depthwise bfloat16",
        "depthwise_gradient float32",
        "reduce_rows float32 weighted",
        "norm float32 batch",
    ],
    "linux-arm": ["gather_multiply float64", "depthwise float16"],
    "baseline-x86": ["gather_multiply bfloat16", "reduce_rows float16 sum"],
}
if os.environ.get("SPARSE3D_TEST_ALL_KERNELS") == "1":
    KERNELS = dict.fromkeys(TARGETS, ALL_KERNELS)

# Every process has these. It may lack the compiler's own helpers, such as float16 conversions.
C_LIBRARY = {"bzero", "memcpy", "memmove", "memset"}
REFERENCE = re.compile(
    r"^\s+(?:(?:bl?|callq?|jmp)\s+|movabsq\s+\$|adrp\s+\w+, (?::got:)?|movz?\s+\w+, #:abs_g0_nc:)"
    r"([A-Za-z_][\w.]*)",
    re.MULTILINE,
)
# Apple's syntax puts the shape on the instruction, and the standard one on the registers.
VECTOR_MULTIPLY_ADD = re.compile(r"fmla(?:\s+v\d+)?\.(?:4s|2d)")


def compile_for(target):
    script = f"""
        import json
        from support import cross_compiling
        cross_compiling.aim_at(*{TARGETS[target]})
        from sparse3d_shared._backends.cpu import vectors
        code = {{each: cross_compiling.compile_kernel(*each.split()) for each in {KERNELS[target]}}}
        print(json.dumps([vectors.TILE_ROWS, vectors.CONVERTS_FLOAT16, code]))
    """
    return json.loads(run_python(script))


def outside_symbols(assembly):
    prefix = "_" if ".subsections_via_symbols" in assembly else ""
    labels = re.findall(r"^([\w.]+):", assembly, re.MULTILINE)
    return {name.removeprefix(prefix) for name in set(REFERENCE.findall(assembly)) - {*labels}}


def runtime_helpers(assembly, symbols):
    """The functions that the code generator calls of its own accord."""
    return outside_symbols(assembly) - set(symbols) - C_LIBRARY


def arithmetic_loops(assembly):
    """The blocks of Arm code that branch to themselves and add or multiply floats."""
    _, *parts = re.split(r"^(\.?LBB\w+):", assembly, flags=re.MULTILINE)
    for label, block in zip(parts[::2], parts[1::2], strict=True):
        loop = re.match(rf"(?s).*\s{re.escape(label)}\n", block)
        if loop and re.search(r"\tf(add|madd|mla|mul)\b", loop[0]):
            yield loop[0]


def test_every_kernel_is_listed():
    for kernels in (ALL_KERNELS, KERNELS["apple"]):
        assert {kernel.split()[0] for kernel in kernels} == set(kernel_builders())


@pytest.mark.slow
@pytest.mark.parametrize("target", ["apple", "linux-arm"])
def test_arm_code_is_vector_code(target):
    tile_rows, converts_float16, code = compile_for(target)
    assert converts_float16
    assert any(outside_symbols(each["assembly"]) for each in code.values())  # Calls are recognised.
    for kernel, compiled in code.items():
        assert not runtime_helpers(**compiled), kernel
        # Moving lanes to scalar registers is the mark of a vector operation taken apart.
        assert len(re.findall(r"\t[su]mov\b", compiled["assembly"])) < 16, kernel
        loops = list(arithmetic_loops(compiled["assembly"]))
        assert not [loop for loop in loops if re.search("Spill|Reload", loop)], kernel
        counts = [len(VECTOR_MULTIPLY_ADD.findall(loop)) for loop in loops if "\tfm" in loop]
        if kernel.startswith(PRODUCTS):
            # A loop for each of the two heights and four widths.
            heights = tile_rows // 2, tile_rows
            assert {rows * width for rows in heights for width in range(1, 5)} <= {*counts}, kernel
        elif re.search("depthwise|weighted", kernel):
            assert max(counts) >= 8, kernel


@pytest.mark.slow
def test_baseline_x86_needs_a_helper_only_for_float16_which_it_leaves_to_numpy():
    _, converts_float16, code = compile_for("baseline-x86")
    assert not converts_float16
    for kernel, compiled in code.items():
        assert bool(runtime_helpers(**compiled)) == ("float16" in kernel.split()), kernel
        assert not re.search(r"%[yz]mm|\tvfmadd", compiled["assembly"]), kernel
