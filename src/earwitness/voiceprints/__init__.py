"""Enrolled speakers: storing their voiceprints, and verifying and identifying against them."""
