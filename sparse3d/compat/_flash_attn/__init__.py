"""flash_attn 2's attention functions, over sparse3d's attention and PyTorch's."""

from .._importer import Modules, named, unavailable, under
from . import interface


def modules() -> Modules:
    functions = named(
        interface.flash_attn_func,
        interface.flash_attn_kvpacked_func,
        interface.flash_attn_qkvpacked_func,
        interface.flash_attn_varlen_func,
        interface.flash_attn_varlen_kvpacked_func,
        interface.flash_attn_varlen_qkvpacked_func,
    ) | unavailable("flash_attn", "flash_attn_with_kvcache")
    return under(
        "flash_attn", {"": functions | {"__version__": "2.8.3"}, "flash_attn_interface": functions}
    )
