"""Reading from the oplog what a step was not told: which documents changed, and what came and went."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, replace

from bson import Timestamp

from materializer.daemon.host import Host
from materializer.databases import by_database, sibling
from materializer.feed.cuts import Cut
from materializer.feed.past_writes import PastWrites, past_writes
from materializer.feed.replay import replay
from materializer.feed.stream import SourceFilter
from materializer.feed.touched import Deliver, Fields
from materializer.plan import Plan


@dataclass(frozen=True)
class PastChanges:
    """The `Oplog` that steps get."""

    host: Host
    plan: Plan

    async def changed(
        self,
        reads: Mapping[str, Fields],
        since: Timestamp,
        until: Timestamp,
        deliver: Deliver,
    ) -> bool:
        names = {self.plan.qualified(name): name for name in reads}
        return await changed_between(
            self.host,
            {each: reads[name] for each, name in names.items()},
            since,
            until,
            lambda each, ids: deliver(names[each], ids),
        )

    def writes(
        self, collection: str, fields: Fields, since: Timestamp, until: Timestamp
    ) -> AsyncGenerator[PastWrites, None]:
        db = sibling(self.host.db, self.plan.databases.get(collection))
        return past_writes(self.host.stream, db, collection, fields, since, until)


async def changed_between(
    host: Host,
    reads: Mapping[str, Fields],
    since: Timestamp,
    until: Timestamp,
    deliver: Deliver,
) -> bool:
    """Deliver the ids that changed between two cuts, by qualified names. Gives whether those are all."""
    is_whole, feed = True, host.stream

    async def deliver_cut(cut: Cut) -> None:
        nonlocal is_whole
        is_whole &= not (cut.gap or cut.lost or cut.removed & reads.keys())
        for name, touched in cut.written.items():
            is_whole &= touched.rerun(reads[name]) is None
            await deliver(name, touched.ids(reads[name]))

    for database, collections in by_database(reads).items():
        wanted = replace(feed.filter, sources=collections, targets=frozenset(), owners=frozenset())
        wanted = SourceFilter("", (), collections) if database else wanted
        await replay(feed, sibling(host.db, database), wanted, [since, until], deliver_cut)
    return is_whole
