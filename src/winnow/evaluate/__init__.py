"""What a smaller model lost: benchmark answers, their grades, and divergence from the original."""
