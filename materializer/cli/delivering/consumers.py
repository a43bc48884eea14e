"""`materializer consumers`."""

from collections.abc import Sequence
from typing import Annotated

from typer import Argument, BadParameter, Option

from materializer.cli.connection import with_views
from materializer.cli.delivering.location import PartitionText, has_many_partitions, locate, locate_all
from materializer.cli.options import Config, DatabaseName, Json, Uri
from materializer.cli.output import say, show_json, show_table, spelt
from materializer.client import Views
from materializer.errors import ViewError
from materializer.views.status import Status
from storage import DocumentStorage
from storage.server.driver import Database


def consumers(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="The view. Default: all.")] = None,
    rewind: Annotated[
        str | None, Option(metavar="CONSUMER", help="Send it everything again, or what follows --to.")
    ] = None,
    to: Annotated[
        str | None, Option(metavar="VERSION", help="The `version` of a page, for --rewind.")
    ] = None,
    remove: Annotated[
        str | None, Option(metavar="CONSUMER", help="Forget its position, and stop it if it runs.")
    ] = None,
    partition: PartitionText = None,
    json: Json = False,
    uri: Uri = None,
    database: DatabaseName = None,
    config: Config = None,
) -> None:
    """List the consumers of views with their lag, or rewind or remove one."""
    is_change = rewind is not None or remove is not None
    if rewind is not None and remove is not None:
        raise BadParameter("pass either --rewind or --remove.")
    if to is not None and rewind is None:
        raise BadParameter("--to goes with --rewind.")
    if partition is not None and not is_change:
        raise BadParameter("--partition goes with --rewind or --remove.")
    if is_change and name is None:
        raise BadParameter("name the view whose consumer it is.")

    async def work(views: Views, db: Database) -> list[Status]:
        if name is None:
            return await views.list()
        if rewind is not None:
            await (await _storage_of(db, name, partition)).rewind_consumer(rewind, to)
        if remove is not None:
            await (await _storage_of(db, name, partition)).remove_consumer(remove)
        return [await views.status(name)]

    statuses = with_views(uri, database, config, work)
    if json:
        show_json([{"view": view.name, **vars(each)} for view in statuses for each in view.consumers])
    elif any(view.consumers for view in statuses):
        show_consumers(statuses)
    else:
        say("There are no consumers. `materializer push` and `DocumentStorage.consume` start one.")


def show_consumers(statuses: Sequence[Status]) -> None:
    rows = [
        (
            each.name,
            view.name if each.partition is None else f"{view.name} {spelt(each.partition)}",
            f"{each.lag_seconds:,.1f} s",
            f"{each.behind:,}",
            each.holder or "not running",
        )
        for view in statuses
        for each in view.consumers
    ]
    if rows:
        show_table(("CONSUMER", "OF", "LAG", "BEHIND", "PROCESS"), rows)


async def _storage_of(db: Database, name: str, partition: str | None) -> DocumentStorage:
    is_of_all = partition is None and await has_many_partitions(db, name)
    if (location := await (locate_all(db, name) if is_of_all else locate(db, name, partition))) is None:
        raise ViewError(f"No daemon has opened {name!r}, so it has no consumers.", "Check the view's name.")
    return DocumentStorage(db, location.target, partition=location.partition)
