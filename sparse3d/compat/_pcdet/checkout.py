"""Making OpenPCDet importable, which is the other thing that its `setup.py develop` does."""

import sys
from pathlib import Path

from .._importer import find_with, other_finders


def add_to_path() -> None:
    """Unless `pcdet` is installed, use the checkout that the script or the user is in."""
    if "pcdet" in sys.modules or find_with(other_finders(), "pcdet", None) is not None:
        return
    script = getattr(sys.modules["__main__"], "__file__", None) or "-"
    for folder in (Path(script).resolve().parent, Path.cwd()):
        root = folder.parent if folder.name == "tools" else folder
        if (root / "pcdet" / "__init__.py").is_file():
            sys.path.append(str(root))
            return
