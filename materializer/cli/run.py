"""`materializer run`."""

from contextlib import AsyncExitStack
from typing import Annotated

import structlog
from typer import Option

from materializer.catalog.server import connect
from materializer.cli.configuration import load_settings
from materializer.cli.logs import configure_logs
from materializer.cli.options import Config, DatabaseName, Uri
from materializer.cli.signals import run_until_signal
from materializer.daemon import Materializer
from materializer.settings import Settings

log = structlog.get_logger()


def run(
    http: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Serve the API and the dashboard. Off loopback, set http_token."),
    ] = None,
    metrics: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Serve only /healthz and /metrics.")
    ] = None,
    queue: Annotated[
        list[str] | None, Option(metavar="NAME", help="Take only the views of this queue. Repeatable.")
    ] = None,
    lease: Annotated[
        str | None,
        Option(metavar="DURATION", help="How long a dead daemon keeps its views from others. Default: 10s"),
    ] = None,
    uri: Uri = None,
    database: DatabaseName = None,
    config: Config = None,
) -> None:
    """Run the daemon, which keeps the database's views current.

    It logs to stderr. SIGTERM or Ctrl-C stops it cleanly; a second one ends it at once.
    """
    settings = load_settings(
        config, uri=uri, database=database, http=http, metrics=metrics, queues=queue or None, lease=lease
    )
    configure_logs(settings.log_level, settings.log_format)
    run_until_signal(_serve(settings))


async def _serve(settings: Settings) -> None:
    log.info("daemon_starting")
    async with AsyncExitStack() as stack:
        daemon = await stack.enter_async_context(Materializer(settings))
        if settings.http or settings.metrics:
            from materializer.web import serving

            db = connect(settings)
            stack.push_async_callback(db.client.close)
            await stack.enter_async_context(serving(daemon, db, settings))
        await daemon.wait_closed()
