"""A row of the result beside the stored document that it would replace, as the policies get it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from materializer.errors import ViewError
from materializer.targets.target import Target
from storage.values import raw
from storage.values.raw import Encoded, Wrapped
from storage.writing.change import Change


class Pair(NamedTuple):
    target: Target
    """Encodes the rows of the pair's partition."""
    prefix: str
    key: str
    stored_id: Wrapped
    row: Encoded | None
    """None if the stored document is to go."""
    stored: Encoded | None
    is_stored_row: bool
    """False if nothing is stored, or a document that is no row."""
    place: int = 0
    """Of the row in the result."""

    def change(self, *, renumber: bool = False) -> Change | None:
        """The change that stores the row, or None if it is stored as it is."""
        assert self.row is not None
        old = self.stored
        if old is not None and not self.is_stored_row:
            old = raw.document({b"_id": raw.stored_id(old)})
        document = self.target.document(self.key, self.stored_id, self.row)
        return self.target.change(self.key, document, old, renumber=renumber)


class Dated(NamedTuple):
    """The partition and the date of a frozen row."""

    prefix: str
    date: float


@dataclass
class Findings:
    """What a comparison has met that the view's status has to tell."""

    unfit: list[tuple[str, ViewError]] = field(default_factory=list)
    """Keys with several rows or no date to freeze by, where that stops only their partition."""
    kept: list[Dated] = field(default_factory=list)
    """Rows that have frozen since they were last right, and differ now."""
    outgrown: set[Dated] = field(default_factory=set)
    """Rows that froze earlier and differ now, if no event can tell of late documents."""
    in_the_way: set[Dated] = field(default_factory=set)
    """Frozen rows whose key the pipeline now gives to a row with a later date."""
    partial: set[float] = field(default_factory=set)
    """The dates of rows that are written though some of their documents may have expired."""

    def refuse(self, prefix: str, key: str, error: ViewError) -> None:
        """Stop the key's partition or, if the view has none, the view."""
        if not prefix:
            raise error
        self.unfit.append((prefix + key, error))


Policy: TypeAlias = Callable[[list[Pair], Findings], list[Pair]]
"""A filter on the pairs that share one key, which is nearly always one pair."""
