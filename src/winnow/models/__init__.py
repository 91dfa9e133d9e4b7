"""What a model is made of, and how to run it one layer at a time."""
