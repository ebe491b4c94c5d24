"""Fused inference: a convolution waits for the norm, sum and activation that follow it."""
