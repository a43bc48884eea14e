"""What a step gives to be committed."""

from collections.abc import AsyncGenerator, Set
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from materializer.engine.pending import PendingWrites
from materializer.engine.state import ViewState
from materializer.targets.changes import Changes


class Size(NamedTuple):
    """How much of a transaction some writes take, as `max_transaction_rows` and its bytes count."""

    rows: int
    bytes: int


@dataclass
class RowWrites:
    """A step's changes to the rows, with their tombstones."""

    changes: Changes
    partly_committed: ViewState
    """The state for as long as only some of them are committed. Their keys are still dirty in it."""
    stopped: Set[str] = field(default_factory=frozenset)
    """The prefixes of the partitions whose rows have to stay as they are."""


@dataclass
class WriteSet:
    """Writes to one view, and the state that they leave it in.

    They commit in one transaction if they fit. Otherwise only the last transaction marks their keys clean.
    """

    state: ViewState
    tables: PendingWrites
    rows: RowWrites | None = None
    """None leaves the rows alone, and so the `as_of` that readers have for them."""
    ends_step: bool = True
    prepares_target: Literal["for one step", "for several steps"] | None = None
    """In place of the writes, which stay pending: make the target ready for a pass over all rows."""


WriteSets: TypeAlias = AsyncGenerator[WriteSet, None]
"""Nearly always one. Each has to commit before the next is asked for."""
