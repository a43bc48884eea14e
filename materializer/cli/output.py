"""Writing for people and for scripts. Users' text is never read as markup or as terminal escapes."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from bson import json_util
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PASSWORD = re.compile(r"(mongodb[+a-z]*:/+[^\s:/]*:).*@", re.IGNORECASE)
_UNWRAPPED = 10_000


def say(*parts: str | Text) -> None:
    """One line, which only the terminal wraps, so that it can be copied and searched."""
    Console().print(Text.assemble(*map(_as_text, parts)), soft_wrap=True)


def styled(text: str, style: str = "") -> Text:
    """Style text, and escape whatever could control a terminal, start a line or fail to be encoded."""
    visible = _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    encoding = Console().encoding
    return Text(visible.encode(encoding, "backslashreplace").decode(encoding), style)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    columns = [Column(heading, overflow="fold") for heading in headings]
    table = Table(*columns, box=None, pad_edge=False, show_header=any(headings))
    for row in rows:
        table.add_row(*map(_as_text, row))
    Console(width=None if sys.stdout.isatty() else _UNWRAPPED).print(table)


def show_json(value: Any) -> None:
    print(json_util.dumps(value, json_options=json_util.RELAXED_JSON_OPTIONS), flush=True)


def spelt(value: Any) -> str:
    """Format a BSON value for people to read."""
    return json_util.dumps(value, json_options=json_util.RELAXED_JSON_OPTIONS, ensure_ascii=False)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(count: float | None) -> str:
    """Format a number of bytes."""
    return "-" if count is None else decimal(round(count))


def complain(message: str, kind: str = "Error") -> None:
    """Print an error. It may quote an argument, which may be a URI with a password in the wrong place."""
    print(f"{kind}:", styled(_PASSWORD.sub(r"\1***@", message)).plain, file=sys.stderr)


def _as_text(part: str | Text) -> Text:
    return part if isinstance(part, Text) else styled(part)
