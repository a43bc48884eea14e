"""Reading from the oplog which documents changed, for a step that was not given their ids."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import replace

from bson import Timestamp
from pymongo.errors import PyMongoError

from materializer.daemon.host import Host
from materializer.feed.cuts import Cut
from materializer.feed.feed import is_beyond_reach
from materializer.feed.replay import replay
from materializer.feed.touched import Fields
from storage.values.raw import Wrapped


async def past_changes(
    host: Host,
    since: Timestamp,
    until: Timestamp,
    reads: Mapping[str, Fields],
    deliver: Callable[[str, Collection[Wrapped]], Awaitable[None]],
) -> bool:
    """Deliver the ids in which these fields of these collections changed. False if some cannot be told."""
    is_whole = True

    async def deliver_cut(cut: Cut) -> None:
        nonlocal is_whole
        is_whole &= not (cut.gap or cut.removed & reads.keys())
        for name, touched in cut.written.items():
            is_whole &= touched.rerun(reads[name]) is None
            await deliver(name, touched.ids(reads[name]))

    wanted = replace(host.stream.filter, sources=frozenset(reads), targets=frozenset(), owners=frozenset())
    try:
        await replay(host.stream, host.db, wanted, [since, until], deliver_cut)
    except PyMongoError as error:
        if not is_beyond_reach(error):
            raise
        return False
    return is_whole
