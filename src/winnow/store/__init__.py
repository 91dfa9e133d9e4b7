"""The results folder as a whole: its lock, checksums, repair and garbage collection."""
