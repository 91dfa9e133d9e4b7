"""Describe a model's experts, router and shape, as derived from transformers' stock classes."""
