"""torchsparse 2.1's settings for a whole process. Few of them can change a result."""

import enum
from types import SimpleNamespace
from typing import Any

from sparse3d_shared._core.checks import check_choice

KMAP_MODES = "hashmap_on_the_fly", "hashmap"
DOWNSAMPLE_MODES = "spconv", "minkowski"


class Dataflow(enum.Enum):
    ImplicitGEMM = 0
    GatherScatter = 1
    FetchOnDemand = 2
    CodedCSR = 3


class ConvMode(enum.Enum):
    mode0 = 0
    mode1 = 1
    mode2 = 2


class TensorCacheMode(enum.Enum):
    SEPARATE_TENSOR_CACHE = 0
    GLOBAL_TENSOR_CACHE = 1


class AttributeDict(dict[str, Any]):
    """A configuration, whose items are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The configuration has no {name!r}, only {list(self)}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def copy(self) -> "AttributeDict":
        return AttributeDict(self)


def initial_settings() -> dict[str, Any]:
    modes = {"kmap_mode": KMAP_MODES[0], "downsample_mode": DOWNSAMPLE_MODES[0]}
    kernels = {"dataflow": Dataflow.ImplicitGEMM, "ifsort": False, "FOD_fusion": True}
    tuning = {"split_mask_num": 1, "split_mask_num_bwd": 3, "epsilon": 0.0, "mm_thresh": 0}
    return {
        "default_conv_config": AttributeDict(modes | kernels | tuning),
        "global_conv_config": None,
        "allow_negative_coordinates": False,
        "tensor_cache_mode": TensorCacheMode.SEPARATE_TENSOR_CACHE,
        "global_tensor_cache": None,
        # As in torchsparse, no layer reads these three.
        "conv_mode": ConvMode.mode0,
        **modes,
    }


CURRENT = SimpleNamespace(**initial_settings())


def accessors(name: str, convert: Any = lambda value: value) -> dict[str, Any]:
    """The functions that get and set a setting."""

    def assign(*args: Any, **kwargs: Any) -> None:
        (value,) = *args, *kwargs.values()
        setattr(CURRENT, name, convert(value))

    return {f"get_{name}": lambda: getattr(CURRENT, name), f"set_{name}": assign}


def clearable(name: str) -> dict[str, Any]:
    return accessors(name) | {f"clear_{name}": lambda: setattr(CURRENT, name, None)}


def get_default_conv_config(conv_mode: Any = ConvMode.mode0, training: bool = False) -> Any:
    """Always the same object, so an edit reaches every layer that has no other."""
    return CURRENT.default_conv_config


def modes_of(config: Any) -> tuple[str, str]:
    """The `kmap_mode` and `downsample_mode` of a layer with this configuration, or with none."""
    default = CURRENT.default_conv_config
    if config is None:
        config = CURRENT.global_conv_config or default
    kmap_mode = config.get("kmap_mode", default.kmap_mode)
    downsample_mode = config.get("downsample_mode", default.downsample_mode)
    check_choice("kmap_mode", kmap_mode, KMAP_MODES)
    check_choice("downsample_mode", downsample_mode, DOWNSAMPLE_MODES)
    return kmap_mode, downsample_mode


def tune(model: Any, data_loader: Any, *args: Any, **kwargs: Any) -> None:
    """Has no effect: it would choose among torchsparse's own kernels."""
