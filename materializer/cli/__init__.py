"""The `materializer` command."""

from materializer.cli.app import main

__all__ = ["main"]
