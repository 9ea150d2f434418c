"""From samples to frames: cepstra, filter banks, speech detection and normalisation."""
