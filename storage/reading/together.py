"""Reading the next page of several logs as of one moment, so that logs which commit together agree.

One command reads the bookkeeping of all. Only the logs with news are then read, at that command's
time: those with a few small rows in one command, and the others each by itself.
"""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

from bson import Timestamp
from more_itertools import chunked

from storage.errors import StorageError
from storage.log import LOGS, Log
from storage.reading.pages import (
    Moment,
    Page,
    may_be_stale,
    present,
    read_page,
    records_of,
    unions_of_entries,
)
from storage.reading.size import PageSize
from storage.reading.version import Version
from storage.server.driver import Document, aggregate, resolved

_WHOLE_RESULT = 2**31 - 1
_LOGS_A_COMMAND = 20
"""Each takes two stages, and Atlas's smallest clusters allow 50."""


class Reading(NamedTuple):
    """What one reader asks of one log."""

    log: Log
    since: Version | None
    limit: int
    in_doubt: bool


async def common_moment(readings: Sequence[Reading], logs: Any) -> Moment | None:
    """The bookkeeping of the logs at one time, or None for a single log, which needs none."""
    if len(readings) < 2:
        return None
    moment = await _moment(readings, logs)
    if any(each.since and may_be_stale(moment.states(each.log)[0], each.since) for each in readings):
        return await _moment(readings, logs, await present(readings[0].log))
    return moment


async def read_together(
    readings: Sequence[Reading], logs: Any, moment: Moment | None, max_bytes: int
) -> list[Page | StorageError]:
    """Give each log's page, or why it cannot be read. The logs that have news share `max_bytes`.

    It needs an async client.
    """
    with_news = sum(moment.unread(each.log, each.since) > 0 for each in readings) if moment else 1
    share = max(1, max_bytes // max(1, with_news))
    if moment and with_news > 1:
        few = [each for each in readings if 0 < moment.unread(each.log, each.since) <= each.limit]
        for some in chunked((each for each in few if each.log.located), _LOGS_A_COMMAND):
            await _read_entries(some, logs, moment, share)

    def page_of(each: Reading) -> Any:
        size = PageSize(each.limit, share)
        return read_page(each.log, logs, each.since, size, in_doubt=each.in_doubt, moment=moment)

    pages = await asyncio.gather(*map(page_of, readings), return_exceptions=True)
    for page in pages:
        if isinstance(page, BaseException) and not isinstance(page, StorageError):
            raise page
    return [page for page in pages if isinstance(page, Page | StorageError)]


async def _moment(readings: Sequence[Reading], logs: Any, after: Timestamp | None = None) -> Moment:
    command: Document = {
        "find": LOGS,
        "filter": {"$or": [records_of(each.log) for each in readings]},
        "batchSize": _WHOLE_RESULT,
        "singleBatch": True,
        "readConcern": {"level": "snapshot", **({"afterClusterTime": after} if after else {})},
    }
    reply = await resolved(logs.database.command(command, codec_options=logs.codec_options))
    cursor = reply["cursor"]
    # With no such collection the server may name no time, and nothing is left to read at it.
    return Moment(
        cursor["atClusterTime"] if cursor["firstBatch"] else reply["operationTime"], cursor["firstBatch"]
    )


async def _read_entries(readings: Sequence[Reading], logs: Any, moment: Moment, max_bytes: int) -> None:
    """Add the entries of these logs to the moment, unless those of a log could exceed `max_bytes`."""
    pipeline: list[Document] = [{"$match": {"_id": ""}}]
    for place, (log, since, limit, _) in enumerate(readings):
        is_small = {"$lte": [{"$bsonSize": "$$ROOT"}, max_bytes // moment.unread(log, since)]}
        tagged = {"$replaceWith": {"of": place, "entry": {"$cond": [is_small, "$$ROOT", None]}}}
        pipeline += unions_of_entries(log, since, limit, tagged)
    found = await aggregate(logs, pipeline, readConcern={"level": "snapshot", "atClusterTime": moment.time})
    for place, (log, since, _, _) in enumerate(readings):
        entries = [each["entry"] for each in found if each["of"] == place]
        if None not in entries:
            moment.entries[log.id, since] = entries
