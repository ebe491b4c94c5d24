"""Numba's own pipeline, aimed at another CPU. It needs a process in which Numba has not started."""

import importlib
import os
import pkgutil
import re

import llvmlite.binding as llvm

from sparse3d_shared._backends import cpu as _cpu


def aim_at(triple, cpu, features):
    """From now on Numba, and so the kernels' choice of tile, takes this CPU for the host."""
    os.environ.update(NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features, NUMBA_BOUNDSCHECK="0")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple = lambda: triple
    llvm.Target.from_default_triple = lambda: llvm.Target.from_triple(triple)
    from numba.core import codegen

    # The code cannot run here, so nothing is loaded.
    codegen.JitEngine.finalize_object = lambda self: None
    codegen.JitEngine.get_function_address = lambda self, name: 1
    codegen.JITCPUCodegen.set_env = lambda self, name, env: None


def kernel_builders():
    """Each function `_NAME_kernel` of the `cpu` backend, by NAME."""
    return {
        match[1]: value
        for module in pkgutil.iter_modules(_cpu.__path__, f"{_cpu.__name__}.")
        for name, value in vars(importlib.import_module(module.name)).items()
        if (match := re.fullmatch(r"_(\w+)_kernel", name))
    }


def compile_kernel(name, *variant):
    """The kernel's assembly, with LLVM's comments, and the symbols that its IR names."""
    from numba import cfunc, types

    signature = types.void(types.CPointer(types.int64))
    library = cfunc(signature, error_model="numpy")(kernel_builders()[name](*variant))._library
    symbols = re.findall(r'@"?([\w.]+)', library.get_llvm_str())
    library.codegen._tm.set_asm_verbosity(True)
    return {"assembly": library.get_asm_str(), "symbols": sorted(set(symbols))}
