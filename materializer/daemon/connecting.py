"""A daemon's connections. `doctor` opens them too, so it fails wherever a daemon could not start."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from pymongo.errors import PyMongoError

from materializer.catalog.server import Server, connect, connection_fault, inspect_server
from materializer.daemon.host import OPENING
from materializer.daemon.slots import Slots
from materializer.feed.shards import committing_transactions
from materializer.settings import Settings
from storage.server.driver import Database

_CONTROL_CONNECTIONS = 1000
"""The stream of each source database holds one all the time. All else on that client needs a few."""
_CONTROL_TIMEOUT_MS = 15_000


class Connections(NamedTuple):
    control: Database
    """The database for the stream and the heartbeat, with a pool that steps cannot exhaust."""
    steps: Database
    slots: Slots
    server: Server


@asynccontextmanager
async def daemon_connections(settings: Settings) -> AsyncIterator[Connections]:
    """Connect, and raise `ConfigError` unless views can be kept exact on this server by this user."""
    name, pool = "materializer", 3 * settings.concurrency + OPENING
    async with (
        connect(
            settings, appname=name, maxPoolSize=_CONTROL_CONNECTIONS, socketTimeoutMS=_CONTROL_TIMEOUT_MS
        ) as control,
        connect(settings, appname=name, maxPoolSize=pool) as steps,
    ):
        server = await inspect_server(control)
        if server.sharded:
            try:
                await committing_transactions(control)
            except PyMongoError as error:
                raise connection_fault(error) from None
        sessions = [steps.client.start_session(causal_consistency=False) for _ in range(settings.concurrency)]
        yield Connections(control, steps, Slots(sessions), server)
