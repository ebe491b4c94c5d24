"""Fused inference in MLX."""
