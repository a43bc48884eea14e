"""Running uvicorn inside the daemon's event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from socket import socket

import uvicorn
from starlette.types import ASGIApp

from materializer.clock import Clock
from materializer.daemon import Materializer
from materializer.settings import Settings
from materializer.tasks import cancel
from materializer.web.addresses import address_of, check_addresses, listen
from materializer.web.apps import full_app, monitoring_app
from materializer.web.feeds.followers import Followers
from materializer.web.feeds.waits import Waits
from materializer.web.panels.history import LagHistory
from storage.server.driver import CODEC, Database

_GRACE = 0.5
"""Seconds that requests get to finish when the listener stops."""


@asynccontextmanager
async def serving(
    daemon: Materializer, db: Database, settings: Settings, *, clock: Clock | None = None
) -> AsyncIterator[list[str]]:
    """Listen on `settings.http` and `settings.metrics`, and give the URLs of those set, in that order.

    `clock` times the end of a user's stream, the fetching of keys and the samples of lag.
    """
    check_addresses(settings)
    db = db.with_options(codec_options=CODEC)
    clock = clock or Clock()
    followers, waits, history = Followers(db, clock), Waits(db), LagHistory(db, clock)
    apps = {
        "http": partial(full_app, daemon, db, followers, waits, history, settings, clock),
        "metrics": partial(monitoring_app, daemon, db),
    }
    async with AsyncExitStack() as stack:
        urls = []
        for setting, app in apps.items():
            if address := address_of(settings, setting):
                listener = stack.enter_context(listen(address, setting))
                await stack.enter_async_context(_running(app(), listener))
                urls.append(f"http://{address._replace(port=listener.getsockname()[1])}")
        if settings.http:
            recording = asyncio.create_task(history.record(), name="materializer lag history")
            stack.push_async_callback(cancel, [recording])
        stack.push_async_callback(waits.close)
        stack.push_async_callback(followers.close)  # first, so that streams and long polls end in good order
        yield urls


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to whoever runs the daemon."""
        yield


@asynccontextmanager
async def _running(app: ASGIApp, listener: socket) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_config=None, access_log=False, server_header=False
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]), name="materializer http")
    try:
        while not (server.started or task.done()):
            await asyncio.sleep(0)
        yield
    finally:
        server.should_exit = True
        await asyncio.wait([task], timeout=_GRACE)
        for connection in list(server.server_state.connections):
            connection.transport.abort()  # a client that reads nothing would hold a polite close for ever
        await asyncio.wait([task], timeout=_GRACE)
        for request in list(server.server_state.tasks):
            request.cancel()
        await task
