"""Deleting the tombstones that are older than their view's `tombstone_ttl`, also of removed views.

The copies that a killed client has left go at the same moments.
"""

import asyncio
import math
from collections.abc import Callable, Mapping

from more_itertools import map_reduce

from materializer.daemon.host import Host
from materializer.daemon.registry import Spec
from materializer.engine.cleanup import drop_old_scratch
from materializer.records import TARGETS
from materializer.views.definition import Definition
from storage.server.driver import Document, bookkeeping, find
from storage.writing.expiry import expire

_AT_MOST_EVERY, _SHARE_OF_A_LIFE = 3600.0, 0.1
"""A tombstone may outlive its time by an hour, or by a tenth of that time if that is less."""


class TombstoneExpiry:
    """Reads a target's tombstones when the daemon starts, and then only when the oldest of them is due."""

    def __init__(self, host: Host, held: Callable[[], Mapping[str, Spec]]) -> None:
        """`held` gives the views that this daemon holds."""
        self._host, self._db, self._held = host, host.plain_db, held
        self._swept, self._names = -math.inf, frozenset[str]()
        self._oldest: dict[tuple[str, float], float] = {}
        """By target and life: a time on the daemon's clock before which no tombstone was written."""
        self._shortest = host.settings.tombstone_ttl

    async def serve(self) -> None:
        while True:
            await asyncio.sleep(self._host.settings.lease)
            await self._host.troubles.persist("tombstone_expiry", lambda: self._sweep(self._held()))

    async def _sweep(self, specs: Mapping[str, Spec]) -> None:
        now, default = self._host.clock.now(), self._host.settings.tombstone_ttl
        lives = {name: view.tombstone_ttl or default for name, view in _valid(specs).items()}
        pause = min(_AT_MOST_EVERY, _SHARE_OF_A_LIFE * min([self._shortest, *lives.values()]))
        if now < self._swept + pause and specs.keys() <= self._names:
            return

        def life_of(record: Document) -> float:
            return lives.get(record["owner"]) or record.get("tombstone_ttl") or default

        mine = {"owner": {"$in": [None, *specs]}}
        fields = ["owner", "target", "partition_by", "tombstone_ttl"]
        records = await find(bookkeeping(self._db, TARGETS), mine, projection=fields)
        groups = map_reduce(records, lambda record: (record["target"], life_of(record)))
        self._oldest = {key: self._oldest.get(key, -math.inf) for key in groups}
        for (target, life), some in groups.items():
            if now >= self._oldest[target, life] + life:
                logs = (
                    None if any(each.get("partition_by") for each in some) else {each["_id"] for each in some}
                )
                self._oldest[target, life] = now - await expire(self._db, target, life, logs)
        await drop_old_scratch(self._db)
        self._names = frozenset(specs)
        self._swept, self._shortest = now, min([default, *(life for _, life in groups)])


def _valid(specs: Mapping[str, Spec]) -> dict[str, Definition]:
    views = ((name, spec.declared and spec.declared.definition) for name, spec in specs.items())
    return {name: view for name, view in views if isinstance(view, Definition)}
