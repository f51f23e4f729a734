"""Sweeps: training variants on the same splits, and comparing them with confidence intervals."""
