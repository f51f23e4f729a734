"""Metrics, calibration, evaluation of a run, and contest submissions."""
