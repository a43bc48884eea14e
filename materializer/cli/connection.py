"""The database of a command that does one thing and ends."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TypeVar

from materializer.catalog.server import connect, inspect_server
from materializer.cli.configuration import load_settings
from materializer.client import Views
from materializer.settings import Settings
from storage.server.driver import Database

_LONGEST_CONNECT = 5.0

T = TypeVar("T")


def with_views(
    uri: str | None,
    database: str | None,
    config: Path | None,
    work: Callable[[Views, Database], Awaitable[T]],
) -> T:
    settings = load_settings(config, uri=uri, database=database)

    async def connected_work() -> T:
        async with connected(settings) as db:
            await inspect_server(db)
            return await work(
                Views(
                    db,
                    partition_field=settings.partition_field,
                    build_read_preference=settings.build_read_preference,
                ),
                db,
            )

    return asyncio.run(connected_work())


def connected(settings: Settings) -> AbstractAsyncContextManager[Database]:
    return connect(impatient(settings))


def impatient(settings: Settings) -> Settings:
    """Shorten the time to connect, so that a person soon hears of a missing server."""
    return settings.model_copy(update={"connect_timeout": min(settings.connect_timeout, _LONGEST_CONNECT)})
