"""All ways by which cuts reach a daemon's views, opened and closed as the views need them."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Set
from dataclasses import dataclass, field, replace
from typing import Any

from bson import Timestamp

from materializer.daemon.host import Host
from materializer.daemon.registry import Spec
from materializer.daemon.rounds.scheduler import Scheduler
from materializer.daemon.routing.lane import Lane
from materializer.daemon.routing.router import Router
from materializer.databases import by_database
from materializer.feed.cuts import Cut
from materializer.feed.feed import Cuts
from materializer.feed.sources import SourceFeed
from materializer.tasks import cancel

Task = asyncio.Task[None]

_FAR_BEHIND = 15
"""Seconds. An idle source database tells how far it has got three times as often."""


@dataclass(eq=False)
class Way:
    """Where some views get their cuts and their turns. The views of a family share one."""

    cuts: Cuts
    router: Router
    scheduler: Scheduler
    lane: Lane | None = None
    tasks: list[Task] = field(default_factory=list)


class Lanes:
    """Has a stream for each source database, and a lane for each set of them that a family of views reads."""

    def __init__(
        self,
        host: Host,
        note: Callable[[Cut], None],
        routed: Callable[[], None],
        died: Callable[[Task], None],
    ) -> None:
        """`note` is told of what changes in a source database besides documents."""
        self._host, self._feed, self._note, self._routed, self._died = host, host.stream, note, routed, died
        self._ways: dict[frozenset[str] | None, Way] = {}
        self._sources: dict[str, tuple[SourceFeed, Task]] = {}
        self._tasks: set[Task] = set()
        self.direct = Router(host.stream.db, host.settings.partition_field)
        """For the views that take their cuts straight from the feed."""

    @property
    def databases(self) -> Set[str]:
        return self._sources.keys()

    @property
    def cut(self) -> Timestamp:
        """A time that all source databases have reached, except those that are stuck."""
        times = [source.cut for source, _ in self._sources.values()]
        return min(
            [self._feed.cut, *(each for each in times if each.time > self._feed.cut.time - _FAR_BEHIND)]
        )

    def follow(self, databases: Set[str], start: Timestamp) -> None:
        """Open a stream on each of these that has none. It must start before the catalog was read."""
        for name in databases - self._sources.keys():
            source = SourceFeed(self._feed, name, start, self._deliver, self._host.troubles)
            self._sources[name] = source, self._spawn(self._follow(source), source.duty)

    def keep_only(self, ways: Iterable[Way], databases: Set[str]) -> None:
        """Close the other lanes, and the streams that neither those lanes nor these databases need."""
        kept = set(ways)
        for key in [key for key, way in self._ways.items() if way not in kept]:
            for task in self._ways.pop(key).tasks:
                self._end(task)
        for name in self._sources.keys() - set(databases).union(*filter(None, self._ways)):
            self._end(self._sources.pop(name)[1])

    def way_of(self, spec: Spec) -> Way:
        if spec.lane not in self._ways:
            self._ways[spec.lane] = self._open(spec.lane)
        return self._ways[spec.lane]

    def watch(self) -> None:
        """Have the streams pass what the routers' views need."""
        routers = {self.direct, *(way.router for way in self._ways.values())}
        sources, targets, owners = (
            frozenset[str]().union(*each)
            for each in zip(*(each.collections for each in routers), strict=True)
        )
        names = by_database(sources)
        self._feed.watch(names.get(None, frozenset()), targets, owners)
        for name, (source, _) in self._sources.items():
            source.watch(names.get(name, frozenset()))
        for way in self._ways.values():
            way.scheduler.poke()

    def offer(self, cut: Cut) -> None:
        for way in self._ways.values() if cut.written or cut.tampered else ():
            if way.lane:
                way.lane.offer(cut)

    def hurry(self, awaited: Iterable[Way] | None) -> None:
        """Spare no cost for a moment, because a client waits for the views of these ways, or of any."""
        for way in self._ways.values():
            way.scheduler.hurry()
        for way in self._ways.values() if awaited is None else awaited:
            if way.lane and way.lane.sources:
                way.lane.hurry()

    async def close(self) -> None:
        await cancel(self._tasks)

    def _open(self, databases: frozenset[str] | None) -> Way:
        host, feed = self._host, self._feed
        if databases is None:
            way = Way(feed, self.direct, Scheduler(host))
        else:
            sources = [self._sources[name][0] for name in sorted(databases)]
            lane = Lane(feed, sources, Router(feed.db, host.settings.partition_field), self._routed)
            way = Way(lane, lane.router, Scheduler(replace(host, feed=lane)), lane)
            way.tasks.append(self._spawn(lane.serve(), "lane"))
        way.tasks.append(self._spawn(way.scheduler.serve(), "scheduler"))
        return way

    def _deliver(self, cut: Cut) -> None:
        self.offer(cut)
        if cut.redefined or cut.reindexed or cut.lost:
            self._note(cut)

    async def _follow(self, source: SourceFeed) -> None:
        while True:
            await source.follow()
            self._note(Cut(source.cut, source.cut, refused={source.name}))
            await asyncio.sleep(1)  # planning finds out the same, and then closes the stream

    def _spawn(self, duty: Coroutine[Any, Any, None], name: str) -> Task:
        task = asyncio.create_task(duty, name=f"materializer {name}")
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def _end(self, task: Task) -> None:
        self._host.tidy(lambda: cancel([task]))

    def _ended(self, task: Task) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            self._died(task)
