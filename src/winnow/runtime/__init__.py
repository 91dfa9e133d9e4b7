"""Running a model's layers: devices, memory, batches and the layer runner."""
