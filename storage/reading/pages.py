"""Reading a page of changes."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from operator import itemgetter
from typing import Any, Generic, NamedTuple, Self

import bson
from bson import Timestamp

from storage.log import IDENTITY, LOGS, Log, LogState
from storage.reading.shared_log import shared_id, time_of_no_rows, time_of_rows
from storage.reading.size import WITH_SIZE, PageSize
from storage.reading.version import Version
from storage.server.driver import CODEC, Document, resolved
from storage.values.model import V

_number = itemgetter("_seq")


class Row(NamedTuple, Generic[V]):
    key: str
    seq: int
    value: V


class _Deletion(NamedTuple):
    key: str | None
    seq: int


class Tombstone(_Deletion):
    """A deleted row. It unpacks as its key and its number."""

    identity: Any = None
    """The value that the key was made from, or None if the stored row did not have it."""

    def __new__(cls, key: str | None, seq: int, identity: Any = None) -> Self:
        tombstone = super().__new__(cls, key, seq)
        tombstone.identity = identity
        return tombstone


@dataclass(frozen=True)
class Page(Generic[V]):
    """The rows that were written and deleted after a version.

    Drop your copy if `reset` is set, apply `changed` and `deleted`, and pass `version` to the next call. If
    `has_more` is set, call again at once. If there is an `as_of`, your copy now equals the view's result at
    that cluster time.
    """

    version: str
    changed: list[Row[V]] = field(default_factory=list)
    tombstones: list[Tombstone] = field(default_factory=list)
    reset: bool = False
    has_more: bool = False
    as_of: Timestamp | None = None
    orphaned: bool = False
    """The view that wrote these rows has been removed or has moved, so no daemon keeps them current."""
    partition: Any = None
    """The partition of all its rows and tombstones."""

    @property
    def deleted(self) -> list[str]:
        return [tombstone.key for tombstone in self.tombstones if tombstone.key is not None]


@dataclass(frozen=True)
class Moment:
    """What has been read of some logs at one cluster time."""

    time: Timestamp
    records: list[Document]
    """Their bookkeeping."""
    entries: dict[tuple[str, Version | None], list[Document]] = field(default_factory=dict)
    """The next rows and tombstones of some, by the log's id and the reader's version. A page uses them up."""

    def states(self, log: Log) -> tuple[LogState, LogState]:
        return _states(log, self.records)

    def unread(self, log: Log, since: Version | None) -> int:
        """The most rows and tombstones that there can be after `since`."""
        head = next((each for each in self.records if each["_id"] == log.head_id), None)
        if head is None:
            return 0
        goes_on = since is not None and since.epoch == head["epoch"] and since.position <= head["counter"]
        return int(head["counter"] - (since.position if since and goes_on else 0))


async def read_page(
    log: Log,
    logs: Any,
    since: Version | None,
    size: PageSize,
    *,
    in_doubt: bool = False,
    values: bool = True,
    moment: Moment | None = None,
) -> Page:
    """`logs` is the bookkeeping collection with the reader's own codec and read preference.

    A reader `in_doubt` has cause to think that a collection was dropped or replaced. With a `moment`, the
    page is as of its time.
    """
    form = await log.locate()
    snapshot = partial(_snapshot, log, logs, since, size, values)
    if moment is None:
        state, shared, entries = await snapshot()
        if since is not None and may_be_stale(state, since):
            state, shared, entries = await snapshot(afterClusterTime=await present(log))
    elif (log.id, since) in moment.entries or not moment.unread(log, since):
        (state, shared), entries = moment.states(log), moment.entries.pop((log.id, since), [])
    else:
        state, shared, entries = await snapshot(atClusterTime=moment.time)
    head = state.head
    if head is None or head["partition_field"] != log.field_in_use:
        if await log.locate_again() != form:
            return await read_page(log, logs, since, size, in_doubt=in_doubt, values=values, moment=moment)
        as_of = time_of_no_rows(shared) if head is None else None
        reset = since is None or since.epoch != ""
        return Page(
            str(Version("", 0)), reset=reset, as_of=as_of, orphaned=shared.orphaned, partition=form.partition
        )
    entries.sort(key=_number)
    complete = since is not None and not in_doubt and _has_no_gap(state, since, entries, size.limit)
    epoch = head["epoch"] if complete else await _epoch(log, head)
    if since is not None and (since.epoch != epoch or not head["floor"] <= since.settled <= head["counter"]):
        return await read_page(log, logs, None, size, values=values, moment=moment)

    place = since or Version(epoch, 0, began=state.horizon)
    horizon = max(state.horizon, place.settled)
    visible = bisect_right(entries, horizon, key=_number)
    taken = size.take(entries[:visible])
    has_more = visible > len(taken)
    position = taken[-1]["_seq"] if has_more else horizon
    changed, tombstones = _decoded(log, logs, taken)
    mark = state.mark if state.finished and epoch == head["epoch"] and not has_more else None
    as_of = time_of_rows(state, shared) if mark and position >= mark["last"] else None
    version = str(place._replace(position=position))
    return Page(version, changed, tombstones, since is None, has_more, as_of, state.orphaned, form.partition)


def page_in(notice: Document, log: Log, logs: Any, since: Version | None, size: PageSize) -> Page | None:
    """The page that a commit's notice holds, if it is the next one and fits.

    It is only for a reader whose last page had no `has_more`. That page may have skipped a row which was
    rewritten after the notice, and the notice's `as_of` would then be wrong.
    """
    entries = notice["entries"]
    if since is None or since.epoch != notice["epoch"]:
        return None
    if not since.position == since.settled == notice["after"]:
        return None
    if len(entries) > size.limit or sum(map(len, entries)) > size.max_bytes:
        return None
    changed, tombstones = _decoded(log, logs, bson.decode_all(b"".join(entries), logs.codec_options))
    version = Version(since.epoch, since.position + len(entries))
    return Page(str(version), changed, tombstones, as_of=notice["as_of"], partition=log.form.partition)


def _decoded(log: Log, logs: Any, entries: list[Document]) -> tuple[list[Row[Any]], list[Tombstone]]:
    changed, tombstones, load, codec = [], [], log.form.load, logs.codec_options
    for entry in entries:
        if "_ord" in entry:
            changed.append(Row(entry["_key"], entry["_seq"], load(entry, codec)))
        else:
            tombstones.append(Tombstone(entry.get("_key"), entry["_seq"], _identity_in(entry, codec)))
    return changed, tombstones


def _identity_in(tombstone: Document, codec: Any) -> Any:
    if IDENTITY not in tombstone:
        return None
    # Text that is not UTF-8 is spelled as in the key, so that deleting such a row always helps a reader.
    if codec.unicode_decode_error_handler == "strict":
        codec = codec.with_options(unicode_decode_error_handler="backslashreplace")
    return bson.decode(tombstone[IDENTITY], codec)["k"]


async def _snapshot(
    log: Log, logs: Any, since: Version | None, size: PageSize, values: bool, **when: Timestamp
) -> tuple[LogState, LogState, list[Document]]:
    """The log's bookkeeping, that of the shared log, and the next rows and tombstones, as of one moment."""
    pipeline = [{"$match": records_of(log)}, *unions_of_entries(log, since, size.limit, values=values)]
    found = await size.fetch(logs, pipeline, readConcern={"level": "snapshot", **when})
    entries = [each for each in found if "_seq" in each]
    return *_states(log, [each for each in found if "_seq" not in each]), entries


def unions_of_entries(
    log: Log, since: Version | None, limit: int, *last: Document, values: bool = True
) -> list[Document]:
    """Stages that add the next tombstones and then the next rows, each passed through the stages `last`."""

    def first(collection: str, query: Document) -> Document:
        keys = {"$project": {"_id": 0, "_key": 1, "_seq": 1, "_ord": 1, IDENTITY: 1}}
        stages: list[Document] = [{"$sort": {"_seq": 1}}, {"$limit": limit + 1}]
        stages += [] if values and collection == log.collection else [keys]
        stages += [WITH_SIZE] if collection == log.collection else []
        return {"$unionWith": {"coll": collection, "pipeline": [{"$match": query}, *stages, *last]}}

    rows = first(log.collection, log.form.rows(seq={"$gt": since.position if since else 0}))
    if since is None:
        return [rows]
    return [first(log.tombstones, {**log.form.scope, "_seq": {"$gt": since.settled}}), rows]


def records_of(log: Log) -> Document:
    """The filter for the bookkeeping that a page needs: the log's own, and that of the shared log."""
    if (shared := shared_id(log)) is None:
        return log.documents
    return {"$or": [log.documents, {"_id": {"$in": [f"{shared}/head", f"{shared}/mark"]}}]}


def _states(log: Log, records: list[Document]) -> tuple[LogState, LogState]:
    def of(log_id: str | None) -> LogState:
        return LogState.of(each for each in records if each["_id"].startswith(f"{log_id}/"))

    return of(log.id), of(shared_id(log))


def may_be_stale(state: LogState, since: Version) -> bool:
    """A secondary, or a primary just after its election, can show less than the reader has already seen."""
    epoch = state.head["epoch"] if state.head else ""
    return since.epoch not in ("", epoch) or state.horizon < since.settled


async def present(log: Log) -> Timestamp:
    """The time of the primary's last write."""
    reply = await resolved(
        log.db.command({"find": LOGS, "filter": {"_id": log.head_id}}, codec_options=CODEC)
    )
    time: Timestamp = reply["operationTime"]
    return time


def _has_no_gap(state: LogState, since: Version, entries: list[Document], limit: int) -> bool:
    """Whether a view's page has every number in its range, which shows that no write was lost in a drop."""
    head = state.head
    if head is None or head["owner"] is None or since.epoch != head["epoch"]:
        return False
    expected = range(since.position + 1, min(state.horizon, since.position + limit + 1) + 1)
    return list(map(_number, entries[: len(expected)])) == list(expected)


async def _epoch(log: Log, head: Document) -> str:
    """The head's epoch, or another if a collection was replaced and no writer has noticed yet."""
    epoch: str = head["epoch"]
    uuids = await log.uuids()
    if uuids == head["uuids"]:
        return epoch
    return blake2b(bson.encode({"epoch": epoch, "uuids": uuids}), digest_size=8).hexdigest()
