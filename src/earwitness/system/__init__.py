"""What Python users call: `train`, `load` and the `System` that they return."""
