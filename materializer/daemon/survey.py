"""Looking, once in each `lease`, for the changes of which the change stream does not tell.

One is an upgrade of the server, after which all views are rebuilt. Another is that the daemon's user may
now read a source database. The third is a target that was resharded,
or moved alone or with its database. It then has a new UUID, so readers take it for a replaced collection, and
get no `as_of` until its view has opened it again.
"""

import asyncio

import structlog

from materializer.catalog.edition import read_edition
from materializer.catalog.sources import UNAUTHORIZED, refusal_of
from materializer.daemon.coordinator import Coordinator
from materializer.daemon.host import Host
from storage.log import LOGS, collection_uuid, tombstones_of
from storage.server.driver import bookkeeping, find, list_collections

log = structlog.get_logger()


class Survey:
    def __init__(self, host: Host, coordinator: Coordinator) -> None:
        self._host, self._coordinator, self._db = host, coordinator, host.feed.db

    async def serve(self) -> None:
        while True:
            await asyncio.sleep(self._host.settings.lease)
            await self._host.troubles.persist("survey", self._look)

    async def _look(self) -> None:
        last = self._coordinator.edition
        edition = await read_edition(self._db, last)
        if edition != last:
            log.info("server_changed", release=edition.release, compatibility=edition.compatibility)
            self._coordinator.saw_edition(edition)
        await self._ask_refused_databases()
        if edition.server.sharded:
            await self._reopen_moved_targets()

    async def _ask_refused_databases(self) -> None:
        refused = {
            spec.view.source_database
            for spec in self._coordinator.specs.values()
            if spec.problem and spec.problem.code == UNAUTHORIZED
        }
        if granted := {name for name in refused if name and not await refusal_of(self._db, name)}:
            self._coordinator.saw_privileges(granted)

    async def _reopen_moved_targets(self) -> None:
        # A first build may replace its target, and then records the new UUID itself.
        built = {
            f"{worker.status.placement.id}/head": worker
            for worker in self._coordinator.workers.values()
            if worker.status.state == "ok" and worker.status.placement
        }
        logged = {"_id": {"$in": list(built)}, "derived": True}
        heads = await find(bookkeeping(self._db, LOGS), logged, projection={"collection": 1, "uuids": 1})
        names = {head["_id"]: (head["collection"], tombstones_of(head["collection"])) for head in heads}
        found = await list_collections(self._db, sorted({name for pair in names.values() for name in pair}))
        for head in heads:
            if head["uuids"] != [collection_uuid(found.get(name)) for name in names[head["_id"]]]:
                log.info("target_moved", view=built[head["_id"]].spec.name)
                built[head["_id"]].reopen()
