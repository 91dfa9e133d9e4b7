"""Store a checkpoint's matrices in fewer bits, as compressed-tensors."""
