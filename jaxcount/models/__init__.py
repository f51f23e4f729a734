"""Backbones, decoders, and the network that combines them."""
