"""Sparse tensors in PyTorch's pytrees, and between processes."""
