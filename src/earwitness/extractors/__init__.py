"""From frames to embeddings: Gaussian mixtures, their statistics, and subspace models."""
