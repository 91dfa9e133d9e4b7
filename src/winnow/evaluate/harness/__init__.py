"""Scores from lm-eval."""
