"""The kinds of checkpoint that Winnow writes. Each container is importable without torch."""
