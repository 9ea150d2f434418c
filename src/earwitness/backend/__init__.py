"""The back end turns embeddings into scores, with projections, PLDA, scorers, s-norm and calibration."""
