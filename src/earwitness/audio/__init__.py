"""This package decodes a path, bytes or samples in memory into blocks of mono samples."""
