"""Benchmarks jaxcount against PyTorch on the same machine. `python -m experiments.speed` runs every part."""

SIZES = {"256x256": (256, 256), "517x333": (333, 517), "1280x720": (720, 1280), "3840x2160": (2160, 3840)}
