"""From a plan to a stock checkpoint. Knows plans, not methods."""
