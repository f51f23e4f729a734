"""Label files to datasets: one reader per format, and the matching of labels to images."""
