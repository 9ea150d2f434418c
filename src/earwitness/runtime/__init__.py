"""Arrays, devices, compiled code, threads and clusters, files, progress and errors."""
