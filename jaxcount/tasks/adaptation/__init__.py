"""Adapts a run to a new camera or class with low-rank updates, while keeping its counts of control images."""
