"""Decode many prompts at once, in this process."""
