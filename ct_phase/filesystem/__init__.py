"""Files on disk, in archives and in memory, and the limits on their size."""
