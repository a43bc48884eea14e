"""Starting and stopping the daemon's workers as the definitions, the catalog and the other daemons change.

One task applies all such changes, one at a time and in order, so a change that arrives while definitions are
being read applies after that read. A worker that a cut makes obsolete is stopped as the cut is delivered,
before any step can use that cut.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bson import Timestamp

from materializer.catalog.edition import Edition
from materializer.daemon.assignment import assign
from materializer.daemon.host import Host
from materializer.daemon.registry import Registry, Spec
from materializer.daemon.reporter import Reporter
from materializer.daemon.rounds.seat import Seat
from materializer.daemon.routing.catch_up import CatchUp
from materializer.daemon.routing.lane import Lane
from materializer.daemon.routing.lanes import Lanes, Way
from materializer.daemon.worker.worker import Worker
from materializer.engine.cleanup import drop_orphans
from materializer.feed.cuts import Cut
from materializer.records import (
    BUILDS,
    DAEMONS,
    ERASURES,
    LEASES,
    REQUESTS,
    STATUS,
    TARGETS,
    TICKS,
    VIEWS,
)
from materializer.records.heartbeats import members
from materializer.records.leases import release
from materializer.records.table_names import ROWS, partial_name
from materializer.targets.history.erasure import PENDING
from materializer.targets.ownership import TARGET_TAKEN
from materializer.views.declared import name_of_id
from materializer.views.ties import Ties
from storage.log import LOGS, tombstones_of
from storage.server.driver import Document, bookkeeping, find

_BOOKKEEPING = {VIEWS, STATUS, LEASES, REQUESTS, TARGETS, LOGS}


@dataclass
class News:
    since: Timestamp | None = None
    """The last cut that has been fully applied, while changes are still pending."""
    everything: bool = False
    membership: bool = False
    views: dict[str, Any] = field(default_factory=dict)
    collections: set[str] = field(default_factory=set)
    databases: set[str] = field(default_factory=set)
    """The source databases in which anything may have changed."""
    leases: set[Any] = field(default_factory=set)
    requests: set[Any] = field(default_factory=set)

    def concerns(self, spec: Spec) -> bool:
        return self.everything or spec.name in self.views or spec.depends_on(self.collections, self.databases)


class Coordinator:
    def __init__(self, host: Host, edition: Edition, died: Callable[["asyncio.Task[None]"], None]) -> None:
        self.workers: dict[str, Worker] = {}
        self.tasks: dict[Worker, asyncio.Task[None]] = {}
        self.catch_up = CatchUp(host)
        self.lanes = Lanes(host, self._note, lambda: self.reporter.routed(), died)
        self.reporter: Reporter = Reporter(host, self.workers, self, self.lanes)
        self.seats: dict[str, Seat] = {}
        self.ready = asyncio.Event()
        self._host, self._died, self._db = host, died, host.feed.db
        self._registry = Registry(self._db, host.settings, host.place, edition)
        self._ways: dict[Worker, Way] = {}
        self._news, self._applying = News(host.feed.cut, everything=True), News()
        self._wake = asyncio.Event()
        self._mine: set[str] = set()
        self._daemons: dict[str, list[str]] = {}
        self._leased: set[str] = set()
        self._requests: dict[str, Timestamp] = {}
        self._distrusted: set[str] = set()
        self._reassign = self._closing = False

    @property
    def specs(self) -> Mapping[str, Spec]:
        return self._registry.specs

    @property
    def ties(self) -> Ties:
        return self._registry.ties

    @property
    def edition(self) -> Edition:
        return self._registry.edition

    def applied(self) -> Timestamp:
        return self._applying.since or self._news.since or self._host.feed.cut

    def report(self, worker: Worker, *, at_once: bool) -> None:
        self.reporter.note(worker, at_once=at_once)

    def saw_members(self, found: list[Document]) -> None:
        daemons = {each["_id"]: each["queues"] for each in found if each["alive"]}
        daemons[self._host.id] = list(self._host.settings.served_queues)
        if daemons != self._daemons:
            self._daemons, self._reassign = daemons, True
            self._wake.set()

    def saw_edition(self, edition: Edition) -> None:
        """Plan every view again, for a server that has changed."""
        self._registry.edition, self._host.server = edition, edition.server
        self._news.since, self._news.everything = self._news.since or self._host.feed.cut, True
        for worker in list(self.tasks):
            self._retire(worker, abort=True)
        self._wake.set()

    def saw_privileges(self, databases: set[str]) -> None:
        """Plan again the views of source databases that the daemon's user may now read."""
        self._note(Cut(self._host.feed.cut, self._host.feed.cut, refused=databases))

    def lane_of(self, worker: Worker) -> Lane | None:
        way = self._ways.get(worker)
        return way.lane if way and worker in way.router else None

    async def deliver(self, cut: Cut) -> None:
        deliveries = await self.lanes.direct.route(cut)  # with no partitions to tell apart, it reads nothing
        # Nothing below may suspend: workers must get all of a cut at the moment that it becomes the feed's.
        for to, collection, ids, rerun in deliveries:
            to.receive(cut, collection, ids, rerun)
        self.lanes.direct.tell_listeners(cut)
        self.lanes.offer(cut)
        if nudges := cut.nudges:
            awaited = (self._ways.get(self.workers[name]) for name in nudges if name in self.workers)
            self.lanes.hurry(filter(None, awaited) if all(nudges) else None)
        if cut.control.pop(TICKS, None):
            self.reporter.ticked(nudged=bool(nudges))
        if cut.control or cut.redefined or cut.reindexed or cut.gap:
            self._note(cut)

    async def serve(self) -> None:
        await self._host.feed.fresh_cut()  # the stream is open before anything that it guards is read
        while True:
            self._wake.clear()
            self._applying, self._news = self._news, News()
            before_reading = self._host.feed.cut
            await self._host.troubles.persist("reading_definitions", lambda: self._apply(self._applying))
            began = time.monotonic()
            self.lanes.follow(self._registry.databases, before_reading)
            self._reconcile()
            self._close_unused_lanes()
            if self._applying.since is not None:
                self.reporter.soon()
            self._applying = News()
            self.ready.set()
            await asyncio.sleep(time.monotonic() - began)  # a stream of declarations must leave time for runs
            await self._wake.wait()

    def close(self) -> None:
        self._closing = True
        self.reporter.leave()
        for worker in self.workers.values():
            worker.retire(abort=False)

    def _note(self, cut: Cut) -> None:
        news = self._news
        news.since = news.since or cut.previous
        news.everything |= cut.gap or bool(cut.removed & _BOOKKEEPING)
        news.membership |= DAEMONS in cut.control
        news.views |= {name_of_id(view_id): view_id for view_id in cut.control.get(VIEWS, ())}
        news.collections |= (changed := _with_changed_facts(cut))
        news.databases |= cut.lost | cut.refused
        news.leases.update(filter(_is_name, cut.control.get(LEASES, ())))
        news.requests.update(filter(_is_name, cut.control.get(REQUESTS, ())))
        if cut.gap or cut.lost:
            self._distrusted.update(
                name
                for name, each in self.workers.items()
                if cut.gap or each.spec.source_database in cut.lost
            )
        for worker in list(self.tasks) if news.everything or news.views or changed or news.databases else ():
            if news.concerns(worker.spec) or _has_lost_its_target(worker, cut):
                self._retire(worker, abort=True)
            worker.saw_indexes_change(cut.reindexed)
            if worker.fields is not None:
                worker.fields.saw_catalog_change(cut)
        self._wake.set()

    async def _apply(self, news: News) -> None:
        if news.everything:
            await self._registry.reload()
            self._leased, self._requests = set(), {}
        elif news.views or news.collections or news.databases:
            await self._registry.update(list(news.views.values()), news.collections, news.databases)
        # A command that fills a collection can outlast its claim, and then makes that collection anew.
        if news.everything or any(name.startswith(BUILDS) for name in news.collections):
            self._host.tidy(lambda: drop_orphans(self._db))
        if news.everything or news.membership:
            self.saw_members(await members(self._db))
        if news.everything or news.leases:
            await self._read_leases(None if news.everything else news.leases)
        if news.everything or news.requests:
            await self._read_requests(None if news.everything else news.requests)
        self._reassign |= news.everything or bool(news.views or news.collections or news.databases)

    async def _read_requests(self, names: set[str] | None) -> None:
        which = {} if names is None else {"_id": {"$in": list(names)}}
        requests = await find(bookkeeping(self._db, REQUESTS), which)
        # A client asks for a refresh after it has asked to erase rows, which a view does as it is opened.
        erasing = (
            await find(bookkeeping(self._db, ERASURES), PENDING, projection=["view"]) if requests else []
        )
        for request in requests:
            self._requests[request["_id"]] = request["at"]
            if worker := self.workers.get(request["_id"]):
                if any(each["view"] == request["_id"] for each in erasing):
                    worker.reopen()
                worker.ask(request["at"])

    async def _read_leases(self, names: set[str] | None) -> None:
        which = {} if names is None else {"_id": {"$in": list(names)}}
        leases = await find(bookkeeping(self._db, LEASES), which, projection={"holder": 1, "term": 1})
        found = {lease["_id"]: lease for lease in leases}
        for name in names or list(found):
            lease = found.get(name)
            self._reassign |= name not in self.specs
            (self._leased.add if lease else self._leased.discard)(name)
            if worker := self.workers.get(name):
                worker.saw_lease(lease)
            elif lease and lease["holder"] == self._host.id:  # a claim that landed after its worker had gone
                await release(self._db, name, self._host.id, None, None)

    def _reconcile(self) -> None:
        if self._closing or not self._reassign:
            return
        self._reassign = False
        settings = self._host.settings
        queues: dict[str, str | None] = dict.fromkeys(self._leased)
        for name, spec in self.specs.items():
            queues[name] = (spec.declared and spec.declared.queue) or settings.default_queue
        mine = self._mine = {
            name
            for name, daemon in assign(queues, self.ties.families, self._daemons).items()
            if daemon == self._host.id
        }
        for name, worker in list(self.workers.items()):
            if name in self.specs and worker.spec is not self.specs[name]:
                self._retire(worker, abort=True)
            elif name not in mine:
                self._retire(worker, abort=False)
        for name in mine:
            spec, old = self.specs.get(name) or Spec(name), self.workers.get(name)
            if (old is None or old.is_stopping) and not self._news.concerns(spec):
                self._start(spec, old)
            if name in self.workers:
                self._update(self.workers[name])
        self.lanes.watch()

    def _close_unused_lanes(self) -> None:
        self.lanes.keep_only(self._ways.values(), self._registry.databases)
        self._registry.forget_except(self.lanes.databases)

    def _start(self, spec: Spec, predecessor: Worker | None) -> None:
        self._host.troubles.forget(spec.name)
        way = self.lanes.way_of(spec)
        host = replace(self._host, db=self._host.db_for([spec.name]), feed=way.cuts)
        worker = self.workers[spec.name] = Worker(host, spec, self, way.scheduler)
        self.seats[spec.name], self._ways[worker] = worker.seat, way
        if worker.fields is not None:
            way.router.listeners.add(worker.fields)
        if worker.maintainer is not None:
            way.router.add(worker)
            worker.ask(self._requests.get(spec.name))
            if spec.name in self._distrusted:
                worker.maintainer.distrust()
        self._distrusted.discard(spec.name)
        before = self.tasks.get(predecessor) if predecessor else None
        task = self.tasks[worker] = asyncio.create_task(worker.live(before), name=f"materializer {spec.name}")
        task.add_done_callback(lambda _: self._ended(worker))

    def _update(self, worker: Worker) -> None:
        status, ties, name = worker.status, self.ties, worker.spec.name
        inputs = ties.upstream.get(name, frozenset())
        tied = inputs, inputs - ties.followed.get(name, inputs), frozenset(ties.group_of(name)) - {name}
        if (status.inputs, status.plain_inputs, status.fellows) != tied:
            status.inputs, status.plain_inputs, status.fellows = tied
            self.report(worker, at_once=True)
        if worker.maintainer is not None and worker.status.error is not None:
            worker.maintainer.retry(TARGET_TAKEN)
            worker.wake()

    def _retire(self, worker: Worker, *, abort: bool) -> None:
        worker.retire(abort=abort)
        if abort and worker in self._ways:
            self._ways[worker].router.remove(worker)

    def _ended(self, worker: Worker) -> None:
        task, name = self.tasks.pop(worker), worker.spec.name
        way = self._ways.pop(worker)
        way.router.remove(worker)
        if worker.fields is not None:  # not before, as its position moves on with the cuts until then
            way.router.listeners.remove(worker.fields)
        if way.lane and way not in self._ways.values():
            self._wake.set()  # to close it
        died = not worker.is_stopping or (not task.cancelled() and task.exception())
        if task.cancelled() or task.exception():
            worker.retire(abort=True)  # it has the lease, so the heartbeat must still call it behind
        elif self.workers.get(name) is worker:
            del self.workers[name], self.seats[name]
            self._host.troubles.forget(name)
            if name not in self._mine or name not in self.specs:  # else it was edited, and carries on here
                self._host.metrics.forget(name)
        if died:
            self._died(task)


def _is_name(value: object) -> bool:
    return isinstance(value, str)


def _has_lost_its_target(worker: Worker, cut: Cut) -> bool:
    declared = worker.spec.declared
    if declared is None or not (cut.removed or cut.filled):
        return False
    own = partial_name(worker.spec.name, worker.lease.term, ROWS) if worker.lease else None
    removed = cut.removed | {target for hidden, target in cut.filled if hidden != own}
    return bool(removed & {declared.target, tombstones_of(declared.target)})


def _with_changed_facts(cut: Cut) -> set[str]:
    """A collection becomes a storage, or stops being one, with the collection of its tombstones."""
    return cut.redefined | cut.reindexed | {name.removesuffix(tombstones_of("")) for name in cut.redefined}
