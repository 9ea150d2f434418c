"""The parts assembled: training a system, storing it, and using it to embed and score."""
