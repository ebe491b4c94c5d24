"""Every adapter. Like `_importer.py`, this loads before PyTorch and needs only Python's library."""

from typing import NamedTuple


class Adapter(NamedTuple):
    """The adapter called NAME is the package `_NAME`, whose `modules()` returns what it provides.

    The package may also have `AFTER_IMPORT`: by module name, a function to call on a real module.
    """

    # The top-level modules whose first import installs it under `sparse3d run`.
    triggers: tuple[str, ...]
    # Under `run`, a real package that imports is kept on these devices. With none, it never is.
    real_serves: tuple[str, ...] = ()
    # What `install` takes as `version` and passes on to `modules`. The first is the default.
    versions: tuple[str, ...] = ()


ADAPTERS = {
    "trellis2": Adapter(("trellis2", "flex_gemm")),
    "o_voxel": Adapter(("o_voxel",), real_serves=("cuda",)),
    "cumesh": Adapter(("cumesh",), real_serves=("cuda",)),
    "trellis": Adapter(("trellis",)),
    "spconv": Adapter(("spconv", "cumm")),
    "torchsparse": Adapter(("torchsparse",), versions=("2.1", "1.4")),
    "minkowski": Adapter(("MinkowskiEngine", "MinkowskiEngineBackend")),
    "torch_scatter": Adapter(("torch_scatter",), real_serves=("cpu", "cuda")),
    "torch_cluster": Adapter(("torch_cluster",), real_serves=("cpu", "cuda")),
    "flash_attn": Adapter(("flash_attn",), real_serves=("cuda",)),
    "pointops": Adapter(("pointops",), real_serves=("cuda",)),
    "pointnet2": Adapter(("pointnet2",), real_serves=("cuda",)),
    "pcdet": Adapter(("pcdet",), real_serves=("cuda",)),
    "det3d": Adapter(("det3d",), real_serves=("cuda",)),
}
