"""Pickled conversion reports from release 0.1.0 name this path."""

from ._io.conversion import ConversionReport as ConversionReport
