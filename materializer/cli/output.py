"""Writing for people and for scripts. Users' text is never read as markup or as terminal escapes."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PASSWORD = re.compile(r"(mongodb[+a-z]*:/+[^\s:/]*:).*@", re.IGNORECASE)


def printable(text: str) -> str:
    """With whatever could steer a terminal, or start a line, spelt as in JSON."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def complain(message: str, kind: str = "Error") -> None:
    """A message may quote an argument, and that may be a URI in the wrong place."""
    print(f"{kind}:", printable(_PASSWORD.sub(r"\1***@", message)), file=sys.stderr)
