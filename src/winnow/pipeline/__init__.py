"""How a stage is described, and the graph that follows from the descriptions. Nothing here imports torch."""
