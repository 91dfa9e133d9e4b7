"""Maintain the results folder: its lock, checksums, repair and garbage collection."""
