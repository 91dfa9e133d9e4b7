"""Draw rows, tokenise them, and pack and label the sequences."""
