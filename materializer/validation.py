"""What the models of settings and of views share."""

from collections.abc import Mapping
from typing import Any

from pydantic import BeforeValidator


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


NOT_A_FLAG = BeforeValidator(_not_a_flag)
"""For numbers: pydantic would read `true` as 1."""


def problem_of(fault: Mapping[str, Any]) -> str:
    """One of pydantic's messages, as a clause."""
    message: str = fault["msg"]
    return message.removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
