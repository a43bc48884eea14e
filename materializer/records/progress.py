"""How far a view has got: what each commit records in its lease document."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from bson import Timestamp

from storage.driver import Document


@dataclass(frozen=True)
class Build:
    """A build that takes several runs."""

    phase: Literal["source", "prepare", "publish"]
    """`source` goes through the source by `_id`; `prepare` readies stored groups for a tail, now that they
    are whole; `publish` turns stored groups into rows."""
    boundary: list[Any]
    """The last `_id` done, in a list because null is an `_id` too; empty at the start of a phase."""
    done: int
    total: int
    fresh: bool = False
    """The target was empty when the first row was written, so it holds this build's rows only."""


@dataclass(frozen=True)
class Progress:
    fingerprint: str | None = None
    """Of everything that decides the rows. Under another, the rest of this record is void."""
    epoch: str | None = None
    """Of the target that the rows went to."""
    time: Timestamp | None = None
    rows: int = 0
    state: bytes | None = None
    """The prefix of the view's stored groups."""
    state_collection: str | None = None
    build: Build | None = None
    torn: bool = False
    """A run in groups has begun and not ended."""
    by_content: bool = False
    request: Timestamp | None = None
    """The refresh request that the last rebuild answered."""
    rebuilt: Timestamp | None = None
    """The cut at which the last rebuild began."""

    def document(self) -> Document:
        return {**vars(self), "build": vars(self.build) if self.build else None}

    @classmethod
    def of(cls, document: Document) -> Self:
        progress = cls(**document)
        return replace(progress, build=Build(**document["build"])) if document.get("build") else progress
