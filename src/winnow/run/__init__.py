"""From settings to jobs: the config, resolving it, what the Snakefile imports, and a job's process."""
