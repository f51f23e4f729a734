"""Validated settings. No module here imports JAX, so that `--help` and argument errors are fast."""

UNNAMED = ("object",)
"""The classes of a run whose labels have no class names."""
