"""PyTorch reference models, and layer-by-layer parity checks of the weights that jaxcount imports."""
