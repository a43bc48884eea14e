"""A view's status as clients report it."""

from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any

from bson import Timestamp

from storage import Consumer

LOAD_SECONDS = 60.0
"""After this long, a cost counts 1/e as much towards `load`."""


@dataclass(frozen=True)
class Status:
    """A view's state, lag and costs. docs/reference/status.md describes the fields."""

    name: str
    state: str
    """`building`, `ok`, `errored`, `cycle`, `paused`, or `unserved` when no live daemon holds the view."""
    strategy: str | None = None
    reason: str | None = None
    as_of: Timestamp | None = None
    """The latest cluster time at which the rows are known to have been right."""
    rows: int = 0
    lag_seconds: float | None = None
    daemon: str | None = None
    progress: float | None = None
    """From 0 to 1, during a build."""
    error: str | None = None
    error_code: str | None = None
    target: str | None = None
    partition: Any = None
    form: str | None = None
    inputs: tuple[str, ...] = ()
    """The views whose rows it reads."""
    table_bytes: int = 0
    """The size of the documents in its tables, without compression or indexes."""
    skipped: int = 0
    """How many documents, groups and rows it leaves out because they fail."""
    kept: int = 0
    """How many rows froze before they were up to date, as their documents may have expired in an outage."""
    consumers: tuple[Consumer, ...] = ()
    """The view's consumers. Only `Views.status` and `Views.list` fill this in."""
    stopped: tuple[Any, ...] = ()
    """Under `partition_by`, the partitions whose rows stay as they are because something in them fails."""
    load: float = 0.0
    """The share of about the last minute that it spent waiting for the server."""
    nodes: tuple[dict[str, Any], ...] = ()
    """The plan's nodes, each with `title`, `stages`, `inputs`, `cost`, `server_seconds`, `documents` and
    `table_bytes`."""
    phase: str | None = None
    """What a build is doing: `starting`, `filling`, `indexing`, `grouping`, `catching_up`, `comparing` or
    `writing_fields`."""
    together: str | None = None
    """The name that it shares with the views that commit in one transaction with it."""
    plain_inputs: tuple[str, ...] = ()
    """Those of its `inputs` that are paused or periodic, and so count as the collections that they are."""
    late: int = 0
    """How many inserts and updates came for rows that had frozen, and are missing from them."""
    partial: tuple[datetime, ...] = ()
    """The dates of rows that were computed after some of their documents may have expired."""
    source_database: str | None = None
    into: str | None = None
    """The application's collection on whose documents it keeps its rows' fields."""

    def as_dict(self) -> dict[str, Any]:
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        return plain | {"consumers": tuple(dict(vars(consumer)) for consumer in self.consumers)}

    def __getitem__(self, name: str) -> Any:
        """Give a field by name, as the status document would."""
        return self.name if name == "_id" else self.as_dict()[name]
