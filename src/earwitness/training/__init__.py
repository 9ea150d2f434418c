"""Making a model: the one training pipeline, calibration and adaptation."""
