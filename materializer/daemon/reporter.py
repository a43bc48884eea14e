"""Writing the statuses that changed, and then the heartbeat. No step waits for either."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Protocol

from bson import Timestamp
from pymongo import UpdateOne
from pymongo.errors import BulkWriteError, PyMongoError

from materializer.daemon.host import Host
from materializer.daemon.metrics import Reading
from materializer.daemon.routing.lane import Lane
from materializer.daemon.routing.lanes import Lanes
from materializer.daemon.worker.status import late_of, skipped_of, wall_of
from materializer.daemon.worker.worker import Worker
from materializer.records import STATUS, VIEWS
from materializer.records.heartbeats import beat, members, period_of
from materializer.tasks import set_within
from materializer.views.declared import name_of_id
from storage.server.driver import Document, bookkeeping, find

_PROMPT, _LEISURELY = 0.003, 0.25
_WAITER_PATIENCE = 2.0
"""For this many seconds after a client asks for a report, every step is reported promptly."""
_DUPLICATE_KEY = 11000
_TROUBLES_TOLD = 2000
"""Keeps the heartbeat far below the size limit of a document."""


class Coordinating(Protocol):
    """What the reporter needs of the coordinator."""

    def applied(self) -> Timestamp: ...

    def saw_members(self, found: list[Document]) -> None: ...

    def lane_of(self, worker: Worker) -> Lane | None: ...


class Reporter:
    def __init__(
        self, host: Host, workers: Mapping[str, Worker], coordinator: Coordinating, lanes: Lanes
    ) -> None:
        self._host, self._workers, self._coordinator, self._lanes = host, workers, coordinator, lanes
        self._told_of_unrouted, self._cut = False, Timestamp(0, 0)
        self._db = host.feed.db
        self._period = period_of(host.settings.lease)
        self._queues = list(host.settings.served_queues)
        self._changed: set[Worker] = set()
        self._untold: set[Worker] = set()
        """Those whose steps were not worth a new status. It is written when a client waits, or they stop."""
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._nudged = self._looked = self._beaten = -float("inf")

    def note(self, worker: Worker, *, at_once: bool) -> None:
        """Note that a status has changed. After an ordinary step, the next heartbeat is soon enough."""
        self._changed.add(worker)
        if at_once or self._is_awaited:
            self.soon()
        elif worker.status.building:
            self.soon(_LEISURELY)

    @property
    def _is_awaited(self) -> bool:
        return time.monotonic() < self._nudged + _WAITER_PATIENCE

    def soon(self, delay: float = _PROMPT) -> None:
        """Report after a tick, so that the heartbeat's cut is later than what prompted it."""
        loop = asyncio.get_running_loop()
        if self._timer is None or not loop.time() < self._timer.when() <= loop.time() + delay:
            self.stop_timer()
            self._timer = loop.call_later(delay, self._host.feed.tick)

    def leave(self) -> None:
        """Serve no queue any more, so that other daemons take the idle views while the last runs end."""
        self._queues = []
        self._due.set()

    def stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def ticked(self, *, nudged: bool) -> None:
        self._nudged = time.monotonic() if nudged else self._nudged
        self._due.set()

    def routed(self) -> None:
        """Report if someone may be waiting to hear that the views of a lane have got a cut."""
        if self._told_of_unrouted and self._is_awaited:
            self._due.set()

    async def serve(self) -> None:
        while True:
            await set_within(self._due, 1.5 * self._period)
            self._due.clear()
            try:
                await self.report()
                await self._look_around()
            except PyMongoError as error:
                self._host.troubles.failed("heartbeat", error)  # the next is due within a period anyway
            else:
                self._host.troubles.succeeded("heartbeat")

    async def report(self) -> None:
        """Write the statuses and the heartbeat from one moment, so that neither is older than the other."""
        host, changed, self._changed = self._host, self._changed, set()
        changed |= {each for each in self._untold if self._is_awaited or each.is_stopping}
        summaries = {
            each: each.status.summary(host.id, each.lease)
            for each in changed
            if each.lease and each.spec.declared
        }
        statuses = {
            each: each.status.document(summary, each.lease, host.feed.wall)
            for each, summary in summaries.items()
            if each.lease and (self._is_awaited or each.is_stopping or each.status.is_worth_writing(summary))
        }
        self._untold = (self._untold - changed) | (summaries.keys() - statuses.keys())
        # An idle source database is a few seconds behind the feed. Its views are listed only for a waiter.
        cut = host.feed.cut if self._is_awaited else self._lanes.cut
        lanes = filter(None, map(self._coordinator.lane_of, self._workers.values()))
        self._told_of_unrouted, self._cut = any(lane.cut < cut for lane in lanes), cut
        heartbeat = {
            "queues": self._queues,
            "sessions": host.slots.session_ids,
            "claims": host.claims.made,
            "build_read_preference": host.settings.build_read_preference,
            "cut": cut,
            "applied": min(self._coordinator.applied(), cut),
            "fresh_until": host.feed.wall and host.feed.wall + timedelta(seconds=1.5 * self._period),
            "behind": [entry for worker in self._workers.values() if (entry := self._behind(worker))],
            "into": [
                each.fields.entry(each.lease, cut)
                for each in self._workers.values()
                if each.fields and each.lease
            ],
            "troubles": [
                {"duty": trouble.duty, "view": trouble.view, "error": trouble.error}
                for trouble in host.troubles.lasting[:_TROUBLES_TOLD]
            ],
        }
        try:
            await self._write(list(statuses.values()))
        except BaseException:
            self._changed |= changed
            raise
        for worker in statuses:
            worker.status.written(summaries[worker])
        await beat(self._db, host.id, host.settings.lease, heartbeat)

    def readings(self) -> Iterator[Reading]:
        feed = self._host.stream
        silence = time.monotonic() - feed.heard
        for name, worker in list(self._workers.items()):
            if worker.lease is None or worker.spec.declared is None:
                continue
            entries = self._behind(worker), worker.fields and worker.fields.entry(worker.lease, self._cut)
            since = min((entry["since"] for entry in entries if entry and entry["since"]), default=None)
            lag = (
                (feed.wall - since).total_seconds() + silence
                if feed.wall and since
                else silence - 1.5 * self._period
            )
            state, fields = worker.status.state, worker.status.fields
            rows, skipped = worker.lease.rows, skipped_of(worker.lease) + fields.skipped
            stopped = len({*worker.lease.checkpoint.get("stopped", ()), *fields.stopped})
            yield Reading(
                name,
                fields.state if state == "ok" else state,
                rows,
                max(lag, 0.0),
                skipped,
                stopped,
                late_of(worker.lease),
                worker.status.nodes(worker.lease),
            )

    def _behind(self, worker: Worker) -> Document | None:
        """Give the view's heartbeat entry. It counts as behind until it has been given the latest cut."""
        entry, lane = worker.behind(), self._coordinator.lane_of(worker)
        if lane is None or (lane.unrouted is None and lane.cut >= self._cut):
            return entry
        since = lane.unrouted.first_wall if lane.unrouted else None
        if since is None:
            since = wall_of(lane.cut) if lane.cut < self._lanes.cut else lane.wall
        idle = {"view": worker.spec.name, "time": lane.cut, "since": since}
        return {**(entry or idle), "busy": True}

    async def _write(self, statuses: list[Document]) -> None:
        if not statuses:
            return
        replacements = [
            UpdateOne(
                {"_id": status["_id"], "term": {"$not": {"$gt": status["term"]}}},
                [{"$replaceWith": {"$literal": status}}],  # unlike a replacement, it logs only what differs
                upsert=True,
            )
            for status in statuses
        ]
        try:
            result = await bookkeeping(self._db, STATUS).bulk_write(replacements, ordered=False)
            created = list(result.upserted_ids)
        except BulkWriteError as error:  # a duplicate is the status of a later term, which stands
            faults = error.details["writeErrors"]
            if not faults or any(fault["code"] != _DUPLICATE_KEY for fault in faults):
                raise
            created = [upsert["index"] for upsert in error.details["upserted"]]
        if created:
            await self._withdraw_if_removed([statuses[index] for index in created])

    async def _withdraw_if_removed(self, statuses: list[Document]) -> None:
        """The last status of a removed view can land after the clean-up, and would stay for ever."""
        which = {"_id": {"$in": [status["_id"] for status in statuses]}}
        found = await find(bookkeeping(self._db, VIEWS), which, projection={"_id": 1})
        declared = {name_of_id(definition["_id"]) for definition in found}
        if removed := [{"_id": s["_id"], "term": s["term"]} for s in statuses if s["view"] not in declared]:
            await bookkeeping(self._db, STATUS).delete_many({"$or": removed})

    async def _look_around(self) -> None:
        now, last, self._beaten = time.monotonic(), self._beaten, time.monotonic()
        if now - last > self._host.settings.lease / 2:
            # The database was away for the others too. They get a moment before they count as dead.
            self._looked = now + self._period
        elif now - self._looked > self._period / 2:
            self._looked = now
            self._coordinator.saw_members(await members(self._db))
