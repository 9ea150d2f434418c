"""From embeddings to scores: projections, PLDA and scorers."""
