"""One module or package per training method. Each defines a `TrainingTask` and passes it to `run_training`."""
