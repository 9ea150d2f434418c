"""This package simulates channels, spoofing attacks, non-speech sounds and voices, to add to the training data."""
