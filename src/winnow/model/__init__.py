"""What a model is, and how its weights are stored."""
