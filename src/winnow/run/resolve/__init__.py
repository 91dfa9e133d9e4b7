"""Turn settings into a run: Hub commits, file digests and `auto` values. It never imports torch."""
