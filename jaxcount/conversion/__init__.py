"""Import of `.pth` and safetensors checkpoints as Flax weights."""
