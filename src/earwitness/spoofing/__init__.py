"""Telling real speech from spoofs, and joining that evidence with a verifier's."""
