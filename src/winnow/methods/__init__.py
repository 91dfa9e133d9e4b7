"""Which experts stay or merge. Knows tensors and statistics, not files or Snakemake."""
