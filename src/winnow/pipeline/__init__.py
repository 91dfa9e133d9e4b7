"""What the Snakefile imports: the resolved run and where its artifacts lie. Never imports torch."""
