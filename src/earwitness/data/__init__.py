"""Audio, lists, embeddings and model files."""
