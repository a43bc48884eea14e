"""Starting, supervising and stopping a daemon."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Self

import pymongo
import structlog
from prometheus_client import CollectorRegistry
from pymongo import IndexModel
from pymongo.errors import ConfigurationError, PyMongoError

from materializer.catalog.edition import read_edition
from materializer.catalog.server import connection_fault
from materializer.catalog.uri import reduced
from materializer.clock import Clock
from materializer.daemon.budget import Budget
from materializer.daemon.connecting import daemon_connections
from materializer.daemon.coordinator import Coordinator
from materializer.daemon.expiry import TombstoneExpiry
from materializer.daemon.host import Host
from materializer.daemon.metrics import Metrics
from materializer.daemon.survey import Survey
from materializer.errors import ConfigError, MaterializerError
from materializer.feed.feed import Feed
from materializer.feed.stream import Filter
from materializer.logs import crash, told
from materializer.records import DAEMONS, TICKS
from materializer.records.heartbeats import period_of
from materializer.settings import Settings
from materializer.targets.generations import GenerationOptions
from materializer.targets.hints import Hints, ViewHint
from materializer.targets.placement import StorageTargets, place
from materializer.tasks import cancel, first_of
from materializer.troubles import Troubles
from storage import default_row_key
from storage.server.driver import bookkeeping
from storage.server.faults import is_transient
from storage.server.indexes import build_indexes
from storage.values.keys import RowKey

log = structlog.get_logger()

_FORGET_AFTER = 86_400
"""Seconds after which the heartbeat and the tick of a dead daemon are deleted."""
_DRAINING, _HANDING_OVER = 0.7, 0.9
"""The fractions of `close_timeout` after which it stops waiting for steps, and then for releases."""
_MOMENT = 0.05


class Materializer:
    """The daemon, which keeps the views of one database current.

    Use it as an async context manager, or call `start` and `close`. docs/reference/python.md lists the
    options.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        publish: Callable[[ViewHint], Any] | None = None,
        hint_topic: str | Callable[[str, Any], str] | None = None,
        row_id_of: Callable[[Mapping[str, Any]], Any] | None = None,
        target_id: Callable[[str, Any, int], Any] | None = None,
        storage_targets: StorageTargets | None = None,
        row_key: RowKey = default_row_key,
        clock: Clock | None = None,
    ) -> None:
        self.settings = settings or Settings()
        self.id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(3)}"
        self._clock = clock or Clock()
        self._place = partial(place, settings=self.settings, row_key=row_key, storage_targets=storage_targets)
        self._asks_for_places = storage_targets is not None
        hints = Hints(publish, hint_topic, row_id_of)
        self._generations = GenerationOptions(self._clock, self.settings.generation_grace, hints, target_id)
        self._clients = AsyncExitStack()
        self._tasks: list[asyncio.Task[None]] = []
        self._starting: asyncio.Task[Coordinator] | None = None
        self._running: tuple[Host, Coordinator] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._closed = asyncio.Event()
        self._failure: BaseException | None = None
        self._troubles = Troubles()
        self._metrics = Metrics(
            lambda: self._running[1].reporter.readings() if self._running else (),
            lambda: self._running[0].stream.reconnects if self._running else 0,
        )

    @property
    def healthy(self) -> bool:
        """Whether the daemon is running, its change stream is delivering, and nothing keeps failing."""
        if self._running is None or not self._tasks or self._closing is not None or self._troubles.lasting:
            return False
        feed = self._running[0].stream
        return time.monotonic() - feed.heard < max(self.settings.lease / 2, 15 if feed.sharded else 1)

    @property
    def failing(self) -> list[str]:
        """The names of the daemon's tasks that keep failing, such as `claim` or `stream`."""
        return sorted({trouble.duty for trouble in self._troubles.lasting})

    @property
    def metrics(self) -> CollectorRegistry:
        return self._metrics.registry

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Start the daemon, and return once its change stream is open and it has read the views."""
        if self._starting or self._closing:
            raise MaterializerError("This daemon has been started before.", "Make a new Materializer.")
        # A task of its own, so that `close` can end it at any point.
        self._starting = asyncio.create_task(self._assemble(), name="materializer start")
        try:
            await asyncio.wait([self._starting])
            if self._starting.cancelled():
                await self._closed.wait()
            else:
                await first_of(self._starting.result().ready.wait(), self._closed.wait())
        except BaseException as error:
            await self.close()
            if isinstance(error, PyMongoError):
                raise connection_fault(error) from None
            raise
        self._raise_failure()

    async def wait_closed(self) -> None:
        """Wait until the daemon has stopped, and raise the error that stopped it, if any."""
        await self._closed.wait()
        self._raise_failure()

    async def close(self) -> None:
        """Let the steps in progress commit, release the views and stop, all within `close_timeout`."""
        await asyncio.shield(self._begin_closing())
        self._raise_failure()

    async def _assemble(self) -> Coordinator:
        settings = self.settings
        control, db, slots, server = await self._clients.enter_async_context(daemon_connections(settings))
        for option, reason in reduced(settings.uri).ignored.items():
            log.warning("uri_option_ignored", option=option, reason=reason)
        feed = Feed(
            control,
            Filter(self.id, tuple(session["id"] for session in slots.session_ids)),
            lambda cut: coordinator.deliver(cut),
            self._troubles,
            sharded=server.sharded,
            max_ids=settings.max_pending_ids,
            period=period_of(settings.lease),
        )
        host = Host(
            self.id,
            settings,
            self._clock,
            db,
            feed,
            slots,
            self._metrics,
            self._place,
            self._generations,
            server,
            self._troubles,
            feed,
            db,
            Budget(settings.max_load, self._clock),
            self._asks_for_places,
        )
        coordinator = await self._join(host)
        duties = (
            coordinator.serve,
            coordinator.catch_up.serve,
            coordinator.reporter.serve,
            Survey(host, coordinator).serve,
            TombstoneExpiry(
                host, lambda: {name: each.spec for name, each in coordinator.workers.items()}
            ).serve,
        )
        for duty in (feed.follow, feed.keep_ticking, *duties):
            self._tasks.append(asyncio.create_task(duty(), name=f"materializer {duty.__qualname__}"))
            self._tasks[-1].add_done_callback(self._died)
        log.info("daemon_started", daemon=self.id, database=db.name, queues=list(settings.served_queues))
        return coordinator

    async def _join(self, host: Host) -> Coordinator:
        """Fix the stream's start and write the first heartbeat, through an election if there is one."""
        deadline = time.monotonic() + self.settings.connect_timeout

        def is_final(error: BaseException) -> bool:
            # A node that is still starting seems to the driver to have no sessions.
            may_pass = is_transient(error) or isinstance(error, ConfigurationError)
            return not may_pass or time.monotonic() > deadline

        async def attempt() -> Coordinator:
            db = host.feed.db
            await build_indexes(db, DAEMONS, [IndexModel("expires", expireAfterSeconds=_FORGET_AFTER)])
            await build_indexes(db, TICKS, [IndexModel("at", expireAfterSeconds=_FORGET_AFTER)])
            await host.stream.start()
            coordinator = Coordinator(host, await read_edition(db), self._died)
            self._running = host, coordinator  # from here on there may be a heartbeat to delete
            await coordinator.reporter.report()
            return coordinator

        return await self._troubles.persist("start", attempt, unless=is_final)

    def _died(self, task: "asyncio.Task[None]") -> None:
        error = None if task.cancelled() else task.exception()
        if self._failure is None and (error or self._closing is None):
            self._failure = error or RuntimeError(f"{task.get_name()} ended")
            log.error("task_died", task=task.get_name(), **crash(self._failure))
            self._begin_closing()

    def _raise_failure(self) -> None:
        if isinstance(self._failure, PyMongoError):
            raise connection_fault(self._failure) from None
        if isinstance(self._failure, ConfigError):
            raise self._failure
        if self._failure is not None:
            cause = f"The daemon stopped because one of its tasks failed: {told(self._failure)}."
            raise MaterializerError(cause, "Start it again, and report this with its log.") from self._failure

    def _begin_closing(self) -> "asyncio.Task[None]":
        if self._closing is None:
            if self._starting:
                self._starting.cancel()
            if self._running:
                self._running[1].close()
            self._closing = asyncio.create_task(self._close(), name="materializer close")
        return self._closing

    async def _close(self) -> None:
        began, timeout = time.monotonic(), self.settings.close_timeout
        try:
            await cancel([self._starting] if self._starting else [])
            if self._running:
                await self._wind_down(*self._running, _HANDING_OVER * timeout)
            # The driver's own time limit, since cancelling this would leave its monitors running.
            with pymongo.timeout(max(began + timeout - time.monotonic(), _MOMENT)):
                await self._clients.aclose()
        finally:
            self._closed.set()

    async def _wind_down(self, host: Host, coordinator: Coordinator, timeout: float) -> None:
        handing_over = asyncio.create_task(self._hand_over(host, coordinator), name="materializer hand-over")
        try:
            await asyncio.wait([handing_over], timeout=timeout)
        finally:
            await cancel([handing_over, *self._tasks, *coordinator.tasks.values()])
            await coordinator.lanes.close()
            await cancel(host.background)
            coordinator.reporter.stop_timer()
        if error := TimeoutError("out of time") if handing_over.cancelled() else handing_over.exception():
            log.warning("hand_over_unfinished", daemon=self.id, error=told(error))
        log.info("daemon_stopped", daemon=self.id)

    async def _hand_over(self, host: Host, coordinator: Coordinator) -> None:
        if coordinator.tasks and self._failure is None:
            await asyncio.wait(coordinator.tasks.values(), timeout=_DRAINING * self.settings.close_timeout)
        for worker in coordinator.tasks:
            worker.retire(abort=True)
        if coordinator.tasks:
            await asyncio.wait(coordinator.tasks.values())
        await cancel(self._tasks)
        await coordinator.lanes.close()
        await coordinator.reporter.report()
        await bookkeeping(host.feed.db, DAEMONS).delete_one({"_id": self.id})
        await bookkeeping(host.feed.db, TICKS).delete_one({"_id": self.id})
