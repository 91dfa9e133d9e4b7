"""Tensors on disk, whatever model they belong to."""
