"""Decide which experts stay or merge, refit them, and write the smaller checkpoint."""
