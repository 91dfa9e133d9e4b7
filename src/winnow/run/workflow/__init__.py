"""What the Snakefile imports: a run's start and end, its rules' values, and its output. Nothing here imports torch."""
