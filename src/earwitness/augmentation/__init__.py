"""Simulated channels, attacks, sounds and voices."""
