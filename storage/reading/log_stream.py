"""The one change stream that tells all of a client's followers in a database which logs have news.

An event says "read again", and may bring a notice that saves the read. None has to be kept: after any failure
it is enough to open a new stream and then wake everyone.
"""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextvars import Context
from copy import deepcopy
from typing import Any, ClassVar, NamedTuple, Self

from bson import Timestamp
from pymongo.errors import PyMongoError

from storage.log import CONSUMERS, LOGS, NOTICE, Log
from storage.reading.pages import Page
from storage.reading.shared_log import shared_id
from storage.reading.shared_reads import SharedReads, ThreadLock
from storage.reading.stream import close_stream, open_stream
from storage.server.driver import Database, Document, resolved, run_blocking
from storage.server.faults import Fault, fault_of
from storage.server.retries import may_start_over, outlast

# Not the making of a reservation, nor a move of the counter: neither shows a reader anything.
_OF_HEAD = {"ns.coll": LOGS, "documentKey._id": {"$regex": "/head$"}}
_WANTED = [
    {"ns.coll": LOGS, "operationType": "delete"},
    {
        "ns.coll": LOGS,
        "documentKey._id": {"$regex": "/mark$"},
        "updateDescription.removedFields": {"$ne": NOTICE},
    },
    {**_OF_HEAD, "operationType": {"$in": ["insert", "replace"]}},
    {**_OF_HEAD, "updateDescription.updatedFields.epoch": {"$exists": True}},
    {**_OF_HEAD, "updateDescription.updatedFields.owner": {"$exists": True}},
    {"ns.coll": CONSUMERS, "operationType": "delete"},
    {"ns.coll": CONSUMERS, "updateDescription.updatedFields.round": {"$exists": True}},
    {"operationType": {"$in": ["drop", "rename"]}},
]
_FIELDS = ("operationType", "clusterTime", "txnNumber", "documentKey._id", "ns.coll", "to.coll")
_PIPELINE: list[Document] = [
    {"$match": {"$or": _WANTED}},
    {
        "$project": {
            **dict.fromkeys(_FIELDS, 1),
            NOTICE: f"$updateDescription.updatedFields.{NOTICE}",
            # An update names only the fields whose values it has changed.
            "unfinished": {
                "$ifNull": ["$updateDescription.updatedFields.unfinished", "$fullDocument.unfinished"]
            },
        }
    },
]


class Noted(NamedTuple):
    """A listener's counts just before a page is read."""

    wakes: int
    finishes: int


class Listener(ABC):
    """What the stream has told of one log. Note `wakes`, read a page, and then `wait` with what you noted."""

    reads: SharedReads[Page]
    """Common to the listeners of one stream."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.touched: set[str] | None = None
        """If it is a set before the listener is entered, any log's event wakes it and adds that log's id."""
        self.wakes = 0
        self.finishes = 0
        """How often the log that it shares with the other partitions has become finished."""
        self.doubts = 0
        """How many of the wakes may have been for a dropped or replaced collection."""
        self.losses = 0
        """How often the server no longer had the stream's history."""
        self.cause = object()
        """Identifies the last wake. Listeners with the same one have missed nothing, so can share a read."""
        self.notice: Document | None = None
        """The changes of the last commit, if it was a small one of a view."""
        self.last_time: Timestamp | None = None
        self.failure: Exception | None = None

    def wake(self, cause: object) -> None:
        self.cause = cause
        self.wakes += 1

    def tell_of_finish(self, cause: object) -> None:
        self.cause = cause
        self.finishes += 1

    def fail(self, error: Exception) -> None:
        self.failure = error

    @property
    def noted(self) -> Noted:
        return Noted(self.wakes, self.finishes)

    async def wait(self, noted: int) -> None:
        """Return once `wakes` is past `noted`."""
        await self._until(lambda: self.wakes != noted)

    async def wait_after_page(self, noted: Noted, as_of: Timestamp | None) -> None:
        """Return once there may be a page after one with this `as_of`.

        A partition can get its `as_of` from the shared log alone, so a follower with none waits for that too.
        """
        if as_of is None:
            await self._until(lambda: self.noted != noted)
        else:
            await self.wait(noted.wakes)

    @abstractmethod
    async def _until(self, done: Callable[[], bool]) -> None:
        """Return once the stream has told something that makes `done` true."""


class LogStream:
    """Exists from when its first listener joins until its last one leaves."""

    _existing: ClassVar[dict[Hashable, Any]] = {}
    # Reentrant, because the garbage collector can close an abandoned follower at any point.
    _mutex: ClassVar = threading.RLock()

    def __init__(self, db: Database, key: Hashable) -> None:
        self._db = db
        self._key = key
        self._listeners: dict[str, set[Listener]] = {}
        self._sharing: dict[str | None, set[Listener]] = {}
        """The same listeners, by the id of the log that theirs shares with other partitions."""
        self._of_all_logs: set[Listener] = set()
        self._stream: Any = None

    @classmethod
    def join(cls, listener: Listener, loop: asyncio.AbstractEventLoop | None = None) -> Self:
        db = listener.log.db
        key = id(db.client), db.name, loop  # clients of one server are equal, whatever their credentials
        with cls._mutex:
            stream: Self = cls._existing.get(key) or cls(db, key)
            stream._listeners.setdefault(listener.log.id, set()).add(listener)
            stream._sharing.setdefault(shared_id(listener.log), set()).add(listener)
            if listener.touched is not None:
                stream._of_all_logs.add(listener)
            cls._existing[key] = stream
        return stream

    async def leave(self, listener: Listener) -> None:
        with self._mutex:
            _remove(self._listeners, listener.log.id, listener)
            _remove(self._sharing, shared_id(listener.log), listener)
            self._of_all_logs.discard(listener)
            if self._listeners:
                return
            self._retire()
        await self._stop()

    def _retire(self) -> None:
        with self._mutex:
            if self._existing.get(self._key) is self:
                del self._existing[self._key]

    async def _stop(self) -> None:
        await self._close()

    def _listening(self, log_id: str | None = None) -> list[Listener]:
        with self._mutex:
            groups = (
                list(self._listeners.values()) if log_id is None else [self._listeners.get(log_id, set())]
            )
            return [listener for group in groups for listener in tuple(group)]

    async def _advance(self) -> bool:
        """Take one event, or wait a while for one. Tells whether anyone was woken."""
        what = f"The change stream of the database {self._db.name!r}"
        return await outlast(self._db, what, self._try_to_advance, may_start_over)

    async def _try_to_advance(self) -> bool:
        try:
            if self._stream is not None and self._stream.alive:
                event = await resolved(self._stream.try_next())
                return event is not None and self._tell(event)
            await self._close()
            await self._open()
            return self._doubt(lambda log: True)
        except PyMongoError as error:
            for listener in self._listening():
                listener.losses += fault_of(error) is Fault.HISTORY_LOST
            await self._close()
            raise

    def _tell(self, event: Document) -> bool:
        if "documentKey" not in event:
            names = {event[side]["coll"] for side in ("ns", "to") if side in event}
            return self._doubt(lambda log: bool(names & {log.collection, log.tombstones, LOGS}))
        cause, time = object(), event["clusterTime"]
        log_id = str(event["documentKey"]["_id"]).partition("/")[0]
        with self._mutex:
            sharing = tuple(self._sharing.get(log_id, ())) if event.get("unfinished") is False else ()
            of_all_logs = tuple(self._of_all_logs)
        for listener in of_all_logs:
            assert listener.touched is not None
            listener.touched.add(log_id)
            if event.get("unfinished") is False and log_id == listener.log.id:
                listener.tell_of_finish(cause)
            listener.wake(cause)
        for listener in sharing:
            listener.tell_of_finish(cause)
        listeners = self._listening(log_id)
        for listener in listeners:
            # A view's commit is two events, and the read after the first sees all of it.
            if not ("txnNumber" in event and time == listener.last_time):
                listener.last_time, listener.notice = time, event.get(NOTICE)
                listener.wake(cause)
        return bool(listeners or sharing or of_all_logs)

    def _doubt(self, concerns: Callable[[Log], bool]) -> bool:
        cause = object()
        listeners = [listener for listener in self._listening() if concerns(listener.log)]
        for listener in listeners:
            listener.doubts, listener.notice = listener.doubts + 1, None
            listener.wake(cause)
        return bool(listeners)

    async def _open(self) -> None:
        self._stream = await open_stream(self._db, _PIPELINE)

    async def _close(self) -> None:
        stream, self._stream = self._stream, None
        await close_stream(stream)


def _remove(groups: dict[Any, set[Listener]], key: str | None, listener: Listener) -> None:
    groups[key].remove(listener)
    if not groups[key]:
        del groups[key]


class AsyncLogStream(LogStream):
    """The stream, read by a task.

    A lasting failure goes to every listener, and the next gets a new stream.
    """

    def __init__(self, db: Database, key: Hashable) -> None:
        super().__init__(db, key)
        self.reads = SharedReads[Page](deepcopy)
        self.opened = asyncio.Event()
        # In a context of its own, so that the first follower's `pymongo.timeout` does not bind the others.
        self._task = asyncio.create_task(self._run(), name=f"storage wakeups of {db.name}", context=Context())

    async def _run(self) -> None:
        try:
            await self._open()
            self.opened.set()
            while self._listeners:
                if await self._advance():
                    await asyncio.sleep(0)  # followers go before the next request to the server
        except Exception as error:
            self._retire()
            for listener in self._listening():
                listener.fail(error)
        finally:
            self.opened.set()

    async def _stop(self) -> None:
        try:
            self._task.cancel()
            await asyncio.wait([self._task])
        finally:
            await self._close()


class BlockingLogStream(LogStream):
    """The stream on a blocking client. It has no thread: one waiting follower reads it for all."""

    def __init__(self, db: Database, key: Hashable) -> None:
        super().__init__(db, key)
        self.reads = SharedReads[Page](deepcopy, ThreadLock)
        self._turn = threading.Condition()
        self._is_being_read = False
        self._was_opened = False

    def open(self) -> None:
        with self._turn:
            if not self._was_opened:
                run_blocking(self._open())
                self._was_opened = True

    def read_until(self, done: Callable[[], bool]) -> None:
        while True:
            with self._turn:
                self._turn.wait_for(lambda: done() or not self._is_being_read)
                if done():
                    return
                self._is_being_read = True
            try:
                # In a context of its own, so that this follower's `pymongo.timeout` does not bind the others.
                while not Context().run(run_blocking, self._advance()):
                    pass
            finally:
                with self._turn:
                    self._is_being_read = False
                    self._turn.notify_all()
