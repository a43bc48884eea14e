"""A view as far as its file defines it."""

from dataclasses import dataclass, field
from typing import Any

from materializer.literals import Literal, Place


@dataclass
class ParsedView:
    """A view as it was read from a file, before it is completed and validated.

    `from_pipeline` marks one with no view document behind it, which may lack a name or a source.
    """

    fields: dict[str, Any]
    place: Place
    notes: list[str] = field(default_factory=list)
    from_pipeline: bool = False
    database: str | None = None
    """The one that its script has chosen."""
    output_database: str | None = None
    hint: Any = None


def document_drafts(literal: Literal) -> list[ParsedView]:
    """The drafts of one view document or a list of them."""
    documents = literal.value if isinstance(literal.value, list) else [literal.value]
    places = literal.item_places or [literal.place] * len(documents)
    drafts = []
    for document, place in zip(documents, places, strict=True):
        if not isinstance(document, dict):
            raise place.refuse("This is not a view.", "Write a document with _id, source and pipeline.")
        if is_stage(document):
            raise place.refuse("This is a stage, not a view.", "Put the stages in one array.")
        document.pop("$schema", None)  # It is for the editor.
        drafts.append(ParsedView(document, place))
    return drafts


def is_stage(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(key.startswith("$") for key in value)
