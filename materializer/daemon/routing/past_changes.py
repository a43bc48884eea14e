"""Reading from the oplog what a step was not told: which documents changed, and what came and went."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, replace

from bson import Timestamp

from materializer.daemon.host import Host
from materializer.feed.cuts import Cut
from materializer.feed.inserts import inserted
from materializer.feed.replay import replay
from materializer.feed.snapshots import Batches
from materializer.feed.touched import Fields
from storage.values.raw import Wrapped


@dataclass(frozen=True)
class PastChanges:
    """The `Oplog` that steps get."""

    host: Host

    async def changed(
        self,
        reads: Mapping[str, Fields],
        since: Timestamp,
        until: Timestamp,
        deliver: Callable[[str, Collection[Wrapped]], Awaitable[None]],
    ) -> bool:
        is_whole, feed = True, self.host.stream

        async def deliver_cut(cut: Cut) -> None:
            nonlocal is_whole
            is_whole &= not (cut.gap or cut.removed & reads.keys())
            for name, touched in cut.written.items():
                is_whole &= touched.rerun(reads[name]) is None
                await deliver(name, touched.ids(reads[name]))

        wanted = replace(feed.filter, sources=frozenset(reads), targets=frozenset(), owners=frozenset())
        await replay(feed, self.host.db, wanted, [since, until], deliver_cut)
        return is_whole

    def inserted(self, collection: str, fields: Fields, since: Timestamp, until: Timestamp) -> Batches:
        return inserted(self.host.stream, self.host.db, collection, fields, since, until)
