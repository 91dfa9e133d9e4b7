"""Render conversations in the chat template of a model, and find its answers in the text."""
