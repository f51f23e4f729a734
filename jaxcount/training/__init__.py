"""The run lifecycle and the training step that all tasks share, with their losses, optimizers and monitoring."""
