"""The command line: arguments and printing, and nothing else."""

from earwitness.cli.main import main

__all__ = ["main"]
