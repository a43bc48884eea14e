"""Keeping the facts of the followed views current, with one poll for all of them."""

import asyncio
from collections.abc import Callable
from itertools import count

import structlog
from pymongo.errors import PyMongoError

from materializer.logs import told
from materializer.records import VIEWS
from materializer.tasks import cancel
from materializer.web.feeds.logs import ViewFacts, read_each_facts
from storage import DocumentStorage
from storage.server.driver import Database
from storage.server.faults import is_transient

log = structlog.get_logger()

TURN = 0.2
"""Seconds between looks at a view that has no target yet."""
OUT_OF_REACH_AFTER = 4.0
"""Seconds with no answer to the poll, after which the database counts as lost."""
_TURNS_A_LOOK = 5
"""The other views are looked at once in this many turns."""


class Watch:
    """What the followers of one view share."""

    def __init__(self, view: ViewFacts) -> None:
        self.view = view
        self.followers: set[Callable[[object], None]] = set()
        """Each is called when the facts change or fail, with an object that stands for that change."""
        self.failure: Exception | None = None
        self._reading = view.reading

    def update(self, view: ViewFacts) -> None:
        if view.reading > self._reading:
            self._reading = view.reading
            if view != self.view:
                self.view = view
                self.wake()

    def fail(self, error: Exception) -> None:
        self.failure = error
        self.wake()

    def wake(self) -> None:
        cause = object()
        for wake in self.followers:
            wake(cause)

    def current(self) -> ViewFacts:
        if self.failure is not None:
            raise self.failure
        return self.view


class Watches:
    """`on_outage` is called again and again while the database does not answer. Afterwards all are woken."""

    def __init__(self, db: Database, on_outage: Callable[[], None]) -> None:
        self._db = db
        self._on_outage = on_outage
        self._watches: dict[str, Watch] = {}
        self._is_polling = self._is_in_outage = False
        self._alarm: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def join(self, view: ViewFacts, wake: Callable[[object], None]) -> Watch:
        watch = self._watches.setdefault(view.name, Watch(view))
        watch.update(view)
        watch.followers.add(wake)
        if not self._is_polling:
            self._is_polling = True
            task = asyncio.create_task(self._poll(), name="materializer followers' views")
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return watch

    def leave(self, watch: Watch, wake: Callable[[object], None]) -> None:
        watch.followers.remove(wake)
        if not watch.followers and self._watches.get(watch.view.name) is watch:
            del self._watches[watch.view.name]

    async def close(self) -> None:
        await cancel(self._tasks)
        self._set_alarm(None)

    async def _poll(self) -> None:
        self._set_alarm(OUT_OF_REACH_AFTER)
        try:
            # Any wakeup holds the shared change stream open, so that long polls need not each open it again.
            async with DocumentStorage(self._db, VIEWS).wakeup():
                for turn in count(1):
                    await asyncio.sleep(TURN)
                    at_all = turn % _TURNS_A_LOOK == 0
                    if at_all and not self._watches:
                        return self._stop_polling()
                    watches = self._watches.items()
                    await self._look({name: w for name, w in watches if at_all or w.view.record is None})
        except Exception as error:
            log.warning("watching_views_failed", error=told(error))
            self._stop_polling()
            for watch in list(self._watches.values()):
                self._end(watch, error)

    def _stop_polling(self) -> None:
        self._is_polling = False
        self._set_alarm(None)

    async def _look(self, watches: dict[str, Watch]) -> None:
        if not watches:
            return
        try:
            found = await read_each_facts(self._db, list(watches))
        except PyMongoError as error:
            if not is_transient(error):
                raise
            log.warning("locating_view_failed", error=told(error))
            return
        for name, facts in found.items():
            if isinstance(facts, ViewFacts):
                watches[name].update(facts)
            else:
                self._end(watches[name], facts)
        self._set_alarm(OUT_OF_REACH_AFTER)
        if self._is_in_outage:
            self._is_in_outage = False
            for watch in self._watches.values():
                watch.wake()

    def _set_alarm(self, seconds: float | None) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = None if seconds is None else asyncio.get_running_loop().call_later(seconds, self._ring)

    def _ring(self) -> None:
        self._is_in_outage = True
        self._on_outage()
        self._set_alarm(TURN * _TURNS_A_LOOK)

    def _end(self, watch: Watch, error: Exception) -> None:
        if self._watches.get(watch.view.name) is watch:
            del self._watches[watch.view.name]
        watch.fail(error)
