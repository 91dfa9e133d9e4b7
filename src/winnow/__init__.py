"""Make Mixture-of-Experts language models smaller without training, and see what it cost."""
