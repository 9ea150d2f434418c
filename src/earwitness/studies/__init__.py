"""The papers' experiments, for any corpus."""
