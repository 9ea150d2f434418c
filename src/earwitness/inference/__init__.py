"""Using a model: embedding, scoring and decisions."""
