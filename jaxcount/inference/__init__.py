"""Prediction with a loaded run: tiling, flip averaging, ensembles and postprocessing."""
