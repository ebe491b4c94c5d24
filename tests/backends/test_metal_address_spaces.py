"""The Metal source under clang's rules for OpenCL's address spaces, which the emulation erases."""

import re
import shutil
import subprocess
import sys

import pytest
import torch

from sparse3d._backends.metal import _source
from sparse3d_shared._backends.metal.kernels import STRIP_COUNTS, Kernel
from support.metal_emulation import HEADERS

CLANG = shutil.which("clang") if sys.platform == "linux" else None
pytestmark = pytest.mark.skipif(CLANG is None, reason="the check needs Linux and clang")

KERNELS = [Kernel(product, n) for product in ("gather", "gradient") for n in STRIP_COUNTS]
KERNELS.append(Kernel("reduce", 0))
INDEXES = dict.fromkeys(["entries", "sources", "weight_bits"], torch.int32)
INDEXES["starts"] = torch.int64


def source_of(kernel, dtype=torch.float32):
    inputs = [INDEXES.get(name, dtype) for name in kernel.inputs]
    return _source(kernel, (*inputs, torch.float32 if kernel.product == "gradient" else dtype))


def errors(source):
    source = re.sub(r"#include <\w+>|\[\[.*?\]\]", "", source.replace("[[kernel]]", "__kernel"))
    # Without the generic address space, a pointer that names none is the thread's own.
    features = "-all,+cl_khr_fp16,+__opencl_c_int64"
    options = "-x", "cl", "-cl-std=clc++2021", "-cl-no-stdinc", "-Xclang", f"-cl-ext={features}"
    header = "-include", HEADERS / "address_spaces.h"
    command = [CLANG, "--target=spir64", *options, *header, "-fsyntax-only", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    return done.stderr if done.returncode else ""


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name("T"))
def test_every_kernel_keeps_to_its_address_spaces(kernel):
    as_in_mlx = source_of(kernel, torch.float16).replace("constant int*", "const device int*")
    for source in (source_of(kernel), as_in_mlx):
        if found := errors(source):
            pytest.fail(found)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("threadgroup float* staged =", "float* staged =", "cannot initialize.*__local"),
        ("threadgroup float* staged =", "device float* staged =", "cannot initialize.*__global"),
        ("    threadgroup int* sources,", "int* sources,", "no matching.*'list_pairs'"),
        ("(threadgroup T* staged,", "(device T* staged,", "no matching.*'stage_four'"),
        ("read_sizes(Buffer values)", "read_sizes(device Buffer* values)", "'read_sizes'"),
        ("static constant constexpr const int ROWS", "static int ROWS", "constant address space"),
        ("  int count = 0;", "threadgroup int count;", "non-kernel function variable"),
        ("float sums[HELD];", "float sums[HELD]; sizes[0] = 1;", "read-only"),
    ],
)
def test_the_check_catches(old, new, reason):
    source = source_of(Kernel("gather", 2))
    assert source.count(old) == 1
    assert re.search(reason, errors(source.replace(old, new)))
