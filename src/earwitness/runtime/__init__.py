"""This package provides arrays, devices, compiled code, threads and clusters, files, progress and errors."""
