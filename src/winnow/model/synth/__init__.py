"""Make random checkpoints of any supported architecture, for rehearsals, benchmarks and tests."""
