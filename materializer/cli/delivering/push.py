"""`materializer push`."""

from functools import partial
from typing import Annotated

from typer import Argument, BadParameter, Option

from materializer.catalog.server import inspect_server
from materializer.cli.configuration import load_settings
from materializer.cli.connection import connected
from materializer.cli.delivering.following import ViewConsumer
from materializer.cli.delivering.location import PartitionText
from materializer.cli.options import Config, DatabaseName, Name, Uri, duration
from materializer.cli.serving.logs import configure_logs
from materializer.cli.serving.signals import run_until_signal
from materializer.clock import Clock
from materializer.durations import spelled
from materializer.errors import ConfigError
from storage.consuming.hold import LONGEST_LEASE
from storage.reading.size import PageSize


def push(
    name: Name,
    url: Annotated[str, Argument(metavar="URL", help="Where to post.")],
    consumer: Annotated[
        str | None, Option(metavar="NAME", help="The name of its position. Default: one made from the URL.")
    ] = None,
    partition: PartitionText = None,
    all_partitions: Annotated[
        bool, Option("--all-partitions", help="Every partition. Each page, and its `reset`, is about one.")
    ] = False,
    header: Annotated[
        list[str] | None, Option(metavar="'NAME: VALUE'", help="Add it to each request. It can be repeated.")
    ] = None,
    limit: Annotated[int, Option(metavar="ROWS", min=1, max=100_000, help="The most rows in a page.")] = 1000,
    max_bytes: Annotated[
        int,
        Option(metavar="BYTES", min=1, max=2**31, help="The most bytes in a body with several rows."),
    ] = 500_000,
    timeout: Annotated[
        float, Option(metavar="DURATION", parser=duration, help="Seconds that the receiver gets to answer.")
    ] = 30,
    lease: Annotated[
        str | None,
        Option(metavar="DURATION", help="How long after this process dies another takes over. Default: 10s"),
    ] = None,
    uri: Uri = None,
    database: DatabaseName = None,
    config: Config = None,
) -> None:
    """Post each page of a view's changes to a URL, in order and at least once.

    Requests are signed with MATERIALIZER_PUSH_SECRET, as Standard Webhooks specifies. The position is kept in
    MongoDB, so the next push resumes. It logs to stderr, and SIGTERM or Ctrl-C stops it.
    """
    try:
        from materializer.web.webhooks import Endpoint
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"`push` needs {error.name}, which is not installed.",
            "Install materializer's `push` extra (`pip install httpx standardwebhooks`).",
        ) from None
    if not timeout:
        raise BadParameter("it must be above zero.", param_hint="'--timeout'")
    if all_partitions and partition is not None:
        raise BadParameter("pass either --partition or --all-partitions.")
    settings = load_settings(config, uri=uri, database=database, lease=lease)
    if settings.lease > LONGEST_LEASE:
        raise BadParameter(f"it must be at most {spelled(LONGEST_LEASE)}.", param_hint="'--lease'")
    secret = settings.push_secret.get_secret_value() if settings.push_secret else None
    endpoint = Endpoint(url, secret, timeout, Clock(), max_bytes=max_bytes, headers=header or ())
    consumer_name = endpoint.consumer if consumer is None else consumer
    configure_logs(settings.log_level, settings.log_format)

    async def serve() -> None:
        async with connected(settings) as db:
            await inspect_server(db)
            size = PageSize(limit, max_bytes)
            reader = ViewConsumer(db, name, partition, consumer_name, settings.lease, size, all_partitions)
            await reader.serve(partial(endpoint.serve, name))

    run_until_signal(serve())
