"""This package is the command line. It only parses arguments, calls the library and prints."""

from earwitness.cli.main import main

__all__ = ["main"]
