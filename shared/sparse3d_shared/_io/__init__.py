"""Checkpoints, and other libraries' weights."""
