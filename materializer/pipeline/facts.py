"""What the server's catalog says about a name that a pipeline reads."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from materializer.pipeline.stages import Pipeline


@dataclass(frozen=True)
class Facts:
    kind: Literal["missing", "collection", "capped", "timeseries", "view"] = "missing"
    uuid: str | None = None
    collation: Mapping[str, Any] | None = None
    view_on: str = ""
    pipeline: Pipeline = ()
    indexes: tuple[tuple[tuple[str, Any], ...], ...] = ()
    """The keys of each index that has every document and compares texts by their characters."""
    is_storage: bool = False
    """Whether its documents carry the bookkeeping fields of a storage."""
    time_field: str | None = None
    expires_after: float | None = None
    """The shortest `expireAfterSeconds` of its TTL indexes. It is 0 if documents carry their expiry date."""
    database: str | None = None
    """The source database that it is in, or None for the daemon's own."""
    is_ambiguous: bool = False
    """Whether the name is both that of a view's target and of something in the source database."""

    def finds(self, path: str, given: Collection[str] = ()) -> bool:
        """Whether an index finds documents by equality on this path and on the `given` ones."""
        if path == "_id":
            return True
        leading = (next((key for key in keys if key[0] not in given), ("", 0)) for keys in self.indexes)
        return any(name == path and kind in (1, -1, "hashed") for name, kind in leading)

    def orders(self, sort: Mapping[str, Any], given: Collection[str] = ()) -> bool:
        """Whether an index has the documents with certain values of the `given` paths in this order."""
        wanted = [list(sort.items()), [(name, -direction) for name, direction in sort.items()]]
        return any(
            {name for name, _ in keys[: len(given)]} == set(given)
            and list(keys[len(given) :][: len(sort)]) in wanted
            for keys in (*self.indexes, (("_id", 1),))
        )
