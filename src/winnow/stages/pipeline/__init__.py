"""Define how a stage is described, and derive the graph from the descriptions. Nothing here imports torch."""
