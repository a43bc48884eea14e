"""Committing changes to frozen rows, while the view is being opened and so has no step in flight."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from materializer.records import TARGETS
from materializer.records.leases import Lease
from materializer.targets.history.record import History
from materializer.targets.target import Commit, Target
from storage.errors import OwnershipLost
from storage.server.statements import Write
from storage.server.transaction import Transact
from storage.writing.change import Change

_VOID = "//"
"""Ends a fingerprint that still tells its definition, but equals none that a plan has."""


@dataclass
class HistoryWriter:
    """Each commit is fenced by the lease, leaves the target with no `as_of`, and makes a rebuild due.

    The rebuild computes the rows that are not frozen, and so gives the `as_of` back.
    """

    target: Target
    lease: Lease
    history: History
    transact: Transact
    withhold: Callable[[], Awaitable[object]]
    """Takes the `as_of` from the views that it is `together` with."""
    has_written: bool = False

    async def commit(self, changes: Sequence[Change], history: History, *along: Write) -> None:
        """Write the changes, with the history that says so, in one transaction."""
        target, lease = self.target, self.lease
        if not self.has_written:
            await self.withhold()
        checkpoint = dict(lease.checkpoint)
        if fingerprint := checkpoint.get("fingerprint"):
            checkpoint["fingerprint"] = fingerprint.removesuffix(_VOID) + _VOID
        # A build that began with an empty target would take these rows for its own.
        if self.history.takeover and "freezing" in checkpoint:
            checkpoint["freezing"] = {"answered": checkpoint["freezing"].get("answered", [])}
        mine = {"_id": target.placement.id, "owner": target.view.name}
        lost = OwnershipLost(f"Another view has taken {target.view.target!r}.")
        noting = Write.update(TARGETS, [(mine, {"$set": {"history": history.document()}})], or_else=lost)
        writes = [lease.fence(checkpoint), noting, *along]
        await target.write(Commit(changes, writes, None, True, self.transact, self.transact))
        lease.committed(checkpoint)
        self.history, self.has_written = history, True
