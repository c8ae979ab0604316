"""Files on disk and on the hub."""
