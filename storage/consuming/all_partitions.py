"""A consumer of all partitions of a collection, with one name, one lease and one rewind.

Each partition has a change log of its own, so the consumer keeps a *bookmark* in each:

    {_id: "<log>/search\\n", of: "<consumer>", round: "9f…", version: "1-5f0c…-42-0", partition: "acme"}

A bookmark counts only while it has the consumer's `round`, so a rewind needs to change none. It is written
after its page has been delivered, so even a process that has lost the lease can only make a page come again.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from storage.consuming.deliveries import Delivery, ReadSize
from storage.consuming.hold import Hold
from storage.consuming.renewal import renewing
from storage.errors import WrongPartitioning
from storage.log import COLLECTIONS, CONSUMERS, FORMAT, Log
from storage.reading.follow import read_patiently
from storage.reading.log_stream import Listener
from storage.reading.pages import Page
from storage.reading.size import PageSize
from storage.reading.version import parse_version
from storage.reading.wakeup import BlockingWakeup, Wakeup
from storage.server.driver import Document, bookkeeping, find, resolved

_IDS_A_QUERY = 10_000


class Bookmarks:
    """A consumer's places in the logs of the partitions."""

    def __init__(self, hold: Hold) -> None:
        self._hold = hold
        self._records = bookkeeping(hold.log.db, CONSUMERS)

    def log_of(self, partition: Any) -> Log:
        return Log(self._hold.log.db, self._hold.log.collection, partition)

    async def all(self) -> list[Document]:
        """Those of earlier rounds too."""
        found: list[Document] = await self._hold.patiently(lambda: find(self._records, {"of": self._hold.id}))
        return found

    async def get(self, log: Log) -> Document:
        """It is empty if the consumer starts from the beginning of this log."""
        current = {"_id": self._id(log), "round": self._hold.round}
        return await self._hold.patiently(lambda: resolved(self._records.find_one(current))) or {}

    async def set(self, log: Log, **fields: Any) -> None:
        hold = self._hold
        fields |= {"format": FORMAT, "of": hold.id, "head": log.head_id, "partition": log.form.partition}
        change, own = {"$set": {**fields, "max_tombstones": hold.max_tombstones}}, {"_id": self._id(log)}
        await hold.patiently(lambda: resolved(self._records.update_one(own, change, upsert=True)))

    async def move_past(self, log: Log, page: Page) -> None:
        version = parse_version(page.version)
        assert version is not None
        place = {"version": page.version, "epoch": version.epoch, "position": version.position}
        await self.set(log, **place, round=self._hold.round, taken=None, standing=_standing(page))

    def _id(self, log: Log) -> str:
        """No consumer of that one partition has it, because their names are printable."""
        return f"{log.id}/{self._hold.name}\n"


async def deliveries_of_all(
    hold: Hold, logs: Any, size: PageSize, listener: Wakeup | BlockingWakeup
) -> AsyncGenerator[Delivery, None]:
    """As `deliveries`, with a hold and a listener of the log that has no partition."""
    await _refuse_unless_partitioned(hold.log)
    await hold.register(of_all_partitions=True)
    listener.touched = set()
    try:
        async with listener, renewing(hold):
            while True:
                await hold.claim()
                async with aclosing(_while_held(hold, logs, size, listener)) as held:
                    async for delivery in held:
                        yield delivery
    finally:
        await hold.release()


class _Agenda:
    """The partitions that may have a page, in the order in which they get their turns."""

    def __init__(self, hold: Hold, listener: Listener) -> None:
        self._hold, self._listener = hold, listener
        self._doubts: int | None = None
        self._finishes = listener.finishes
        self.due: dict[str, Any] = {}
        """Partitions by the `_id` of their head."""
        self.without_as_of: dict[str, Any] = {}
        """These can get an `as_of` from the shared log alone, with no event of their own."""

    async def update(self) -> bool:
        """Take in what the stream has told. False if the consumer was rewound, removed or taken over."""
        listener, own = self._listener, self._hold.log
        assert listener.touched is not None
        touched = [listener.touched.pop() for _ in range(min(len(listener.touched), _IDS_A_QUERY))]
        doubts, finishes = listener.doubts, listener.finishes
        if (own.id in touched or doubts != self._doubts) and not await self._hold.still_stands():
            return False
        if doubts != self._doubts:
            await self._look_at_all()
        elif others := [f"{each}/head" for each in touched if each != own.id]:
            heads = {head["_id"]: head["partition"] for head in await self._heads({"_id": {"$in": others}})}
            self.due |= heads
        if finishes != self._finishes:
            self.due |= self.without_as_of
        self._doubts, self._finishes = doubts, finishes
        return True

    async def _look_at_all(self) -> None:
        """A partition that has a bookmark and no log is due as well, since its rows are gone."""
        bookmarks = {each["head"]: each for each in await Bookmarks(self._hold).all()}
        uuids = await self._hold.patiently(self._hold.log.uuids)
        for head in await self._heads({}):
            seen = bookmarks.pop(head["_id"], {})
            at_end = (self._hold.round, head["epoch"], head["counter"], [False, True, False])
            is_at_end = at_end == tuple(map(seen.get, ("round", "epoch", "position", "standing")))
            if not (is_at_end and head["owner"] is not None and head["uuids"] == uuids):
                self.due[head["_id"]] = head["partition"]
        self.due |= {head: each["partition"] for head, each in bookmarks.items()}

    async def _heads(self, which: Document) -> list[Document]:
        own = self._hold.log
        query = {**which, "collection": own.collection, "partition": {"$ne": None}}
        fields = ["partition", "epoch", "counter", "owner", "uuids"]
        heads: list[Document] = await self._hold.patiently(lambda: find(own.logs, query, projection=fields))
        return heads


async def _while_held(
    hold: Hold, logs: Any, size: PageSize, listener: Listener
) -> AsyncGenerator[Delivery, None]:
    bookmarks, agenda, reading = Bookmarks(hold), _Agenda(hold, listener), ReadSize(size)
    while True:
        noted = listener.wakes
        if not await agenda.update():
            return
        if not agenda.due:
            if not hold.is_idle and not await hold.finish_page(None, is_last=True):
                return
            hold.is_idle = True
            if not listener.touched:
                await listener.wait(noted)
            continue
        log = bookmarks.log_of(agenda.due.pop(next(iter(agenda.due))))
        bookmark = await bookmarks.get(log)
        since = parse_version(bookmark.get("version"))
        page = await read_patiently(log, logs, since, reading.size, in_doubt=True)
        if page.version != bookmark.get("version") or page.reset or _standing(page) != bookmark["standing"]:
            if not (time := await hold.take_page(None)):
                return
            if page.reset:  # so that the tombstones after this page are kept
                await bookmarks.set(log, taken=page.version)
            yield (delivery := Delivery(page, time, since))
            reading.learn(page, delivery)
            if not await hold.still_stands():
                return
            await bookmarks.move_past(log, page := delivery.page)
        agenda.without_as_of.pop(log.head_id, None)
        if page.has_more:
            agenda.due[log.head_id] = page.partition
        elif page.as_of is None:
            agenda.without_as_of[log.head_id] = page.partition


def _standing(page: Page) -> list[bool]:
    """What a page tells besides its rows. A change of it is worth a page with none."""
    return [page.has_more, page.as_of is not None, page.orphaned]


async def _refuse_unless_partitioned(log: Log) -> None:
    if log.form.partition is not None:
        raise WrongPartitioning(
            "`all_partitions` needs a handle on the whole storage. Leave out `partition`."
        )
    record = await resolved(bookkeeping(log.db, COLLECTIONS).find_one({"_id": log.collection}))
    if record is not None and record["partition_field"] is None:
        raise WrongPartitioning(f"{log.collection!r} has no partitions. Leave out `all_partitions`.")
