"""Generate text with a whole model, in this process."""
