"""Keep users' text as text in Markdown."""

import re


def markdown_text(text: str) -> str:
    """Escape Markdown's markup. An underscore within a word is no markup, and stays readable."""
    return re.sub(r"[\\<>|*&~\[\]]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
