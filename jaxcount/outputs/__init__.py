"""Outputs derived from predictions: counts by region, CSV and NPZ files, overlays, points, plots and reports."""

from jaxcount.outputs.peaks import find_peaks
from jaxcount.outputs.regions import Regions
from jaxcount.outputs.results import ImageResult, PredictResult, count_image, count_images
from jaxcount.outputs.video import count_video

__all__ = ["ImageResult", "PredictResult", "Regions", "count_image", "count_images", "count_video", "find_peaks"]
