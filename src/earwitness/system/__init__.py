"""What Python users call: `setup`, `train`, `load` and the `System` that they return."""
