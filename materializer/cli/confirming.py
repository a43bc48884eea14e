"""Asking before something is destroyed."""

import sys
from typing import Annotated

from typer import BadParameter, Exit, Option

from materializer.cli.output import say

Yes = Annotated[bool, Option("--yes", help="Do not ask.")]


def confirm(question: str, otherwise: str) -> None:
    """End the command unless the user agrees. `otherwise` says what has then not happened."""
    if not sys.stdin.isatty():
        raise BadParameter(f"there is no terminal to ask on, so pass it. {otherwise}", param_hint="--yes")
    say(f"{question} [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        say(otherwise)
        raise Exit(1)
