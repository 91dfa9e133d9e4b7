"""Measure what a smaller model lost: its benchmark answers, their grades, and its divergence from the original."""
