"""Turn a plan into a stock checkpoint. This package knows plans, not methods."""
