"""What a worker asks of its engine."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping, Sequence, Set
from typing import NamedTuple, Protocol

from bson import Timestamp

from materializer.causes import Cause
from materializer.engine.costs import Costs
from materializer.engine.inputs import InputRows
from materializer.engine.progress import Progress
from materializer.engine.shared_reads import Share
from materializer.engine.transactions import Transactions
from materializer.engine.write_set import Size
from materializer.feed.past_writes import PastWrites
from materializer.feed.touched import Deliver, Fields
from storage.server.statements import Write
from storage.values.raw import Wrapped


class Oplog(Protocol):
    """Tells of the writes after one cut and through another."""

    async def changed(
        self,
        reads: Mapping[str, Fields],
        since: Timestamp,
        until: Timestamp,
        deliver: Deliver,
    ) -> bool:
        """Deliver the ids in which these fields of these collections changed. False if some are unknown."""

    def writes(
        self, collection: str, fields: Fields, since: Timestamp, until: Timestamp
    ) -> AsyncGenerator[PastWrites, None]:
        """The inserts and updates of these fields."""


class Turn(Protocol):
    """A view's part in a round, through which its step reads and commits along with those of other views."""

    @property
    def transactions(self) -> Transactions: ...

    @property
    def is_tied(self) -> bool:
        """Whether the view follows another, is followed, or is `together` with any."""

    @property
    def share(self) -> Share | None: ...

    async def commit(self, writes: Sequence[Write]) -> None:
        """Commit in a transaction of its own."""

    async def publish(self, writes: Sequence[Write], size: Size, stopped: Set[str]) -> None:
        """Commit the writes that leave a whole result, no sooner than those of the views that it follows.

        Raises `Withheld` if that would part it from the views that it is `together` with.
        """

    async def withhold(self) -> None:
        """Take the `as_of` from the views that it is `together` with, before rows commit without theirs."""

    async def inputs_committed(self) -> Mapping[str, Timestamp]:
        """Wait until the followed views have committed. Gives a snapshot of each target that has that."""


class StepRequest(NamedTuple):
    """Asks for one of three things: to rebuild, to move on to a new cut, or to go on with work at the old."""

    since: Timestamp | None
    """The cut that the view stands at, or None to rebuild."""
    cut: Timestamp
    changed: Mapping[str, Collection[Wrapped] | None]
    """By collection, the ids that changed between the two; None where there were too many to name."""
    collections_with_more: Set[str] | None
    """The collections that have more changes than those, for later. None if the view stays put."""
    right_at: Timestamp | None
    """The last cut at which the rows are known to have been right."""
    refresh: Timestamp | None
    """The latest refresh request that a rebuild answers."""
    turn: Turn
    inputs: InputRows | None
    """Where the followed views' rows are right for the cut. None if the state has that."""
    held: Set[str]
    """The partitions that are stopped in those views."""
    fresh_cut: Callable[[], Awaitable[Timestamp]]
    """Gives a cut that is later than every commit so far."""
    oplog: Oplog
    report: Callable[[Progress], None]
    fell_back: Callable[[Cause], None]
    costs: Costs

    @property
    def moves_on(self) -> bool:
        """Whether it takes the view from one cut to another."""
        return self.since is not None and self.collections_with_more is not None
