"""Fused inference in PyTorch."""
