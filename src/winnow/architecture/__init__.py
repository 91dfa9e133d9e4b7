"""What a model is: its experts, router and shape, derived from transformers' stock classes."""
