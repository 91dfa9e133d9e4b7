"""Read and write tensors on disk, whatever model they belong to."""
