"""Make Mixture-of-Experts language models smaller without retraining, and see what it cost."""
