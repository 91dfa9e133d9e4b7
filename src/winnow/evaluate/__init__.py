"""Measure what a smaller model lost: its `fidelity`, and its scores on `code` benchmarks and lm-eval's `harness`.

A model runs in this process (`inference`), or in another (`servers`).
"""
