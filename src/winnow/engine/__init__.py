"""Run a model's layers on a device, within a memory budget."""
