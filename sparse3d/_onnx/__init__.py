"""Export to standard ONNX operators. Only `export.py` may be imported without the extra."""
