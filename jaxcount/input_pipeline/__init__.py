"""From samples to batches: target rendering, packing, loading and on-device augmentation."""
