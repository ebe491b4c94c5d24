"""Argument checks, caches, and the adapters that hide which array library is in use."""
