"""Pickles of modulated transformer blocks from release 0.1.0 name this path."""

from ._parts import _SiLU as _SiLU
