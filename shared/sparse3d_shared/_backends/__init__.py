"""Choosing a backend, and the kernels that both frameworks share."""
