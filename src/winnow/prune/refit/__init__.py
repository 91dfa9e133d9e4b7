"""Fit the kept experts to the original's stream."""
