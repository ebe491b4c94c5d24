"""Semantic segmentation of airborne LiDAR, in PyTorch and in MLX."""
