"""The `gemmweave` command."""

from gemmweave.cli.commands import main

__all__ = ["main"]
