"""`sparse3d run` puts this folder on PYTHONPATH, so that every Python it starts runs this file.

Some are of other versions and lack sparse3d, so the syntax here is old.
"""

import importlib
import os
import sys
import types

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_OLDEST = (3, 10)


def _start():  # type: () -> None
    # Importing `sparse3d.compat` would load NumPy and PyTorch before the script has set their
    # variables. Under another name, its files load without the packages around them.
    package = types.ModuleType("_sparse3d_run")
    package.__path__ = [os.path.dirname(_FOLDER)]
    sys.modules[package.__name__] = package
    importlib.import_module("_sparse3d_run._lazy").start()


def _run_hidden_file():  # type: () -> None
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    if sys.version_info >= _OLDEST and "_sparse3d_run" not in sys.modules:
        _start()
    _run_hidden_file()
