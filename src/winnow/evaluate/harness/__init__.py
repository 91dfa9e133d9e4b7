"""Score models with lm-eval."""
