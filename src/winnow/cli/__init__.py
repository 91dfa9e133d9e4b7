"""The `winnow` command."""

from winnow.cli.dispatch import main

__all__ = ["main"]
