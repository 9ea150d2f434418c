"""Kaldi's files: matrices, archives, scp lists and data directories."""
