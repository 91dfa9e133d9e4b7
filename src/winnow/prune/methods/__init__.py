"""Decide which experts stay or merge. This package knows tensors and statistics, not files or Snakemake."""
