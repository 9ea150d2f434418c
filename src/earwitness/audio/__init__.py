"""From a path, bytes or samples in memory to blocks of mono samples."""
