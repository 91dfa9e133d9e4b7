"""Copy results for publication."""
