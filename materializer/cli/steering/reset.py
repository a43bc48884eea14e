"""`materializer reset`."""

from typing import Annotated

from typer import Argument, BadParameter, Option

from materializer.cli.connection import with_views
from materializer.cli.options import Config, DatabaseName, LoseHistory, Uri
from materializer.cli.output import counted, say
from materializer.client import Views
from storage.server.driver import Database


def reset(
    names: Annotated[list[str] | None, Argument(metavar="[NAME]...", help="The views.")] = None,
    every: Annotated[bool, Option("--all", help="Every view of the database.")] = False,
    lose_history: LoseHistory = False,
    uri: Uri = None,
    database: DatabaseName = None,
    config: Config = None,
) -> None:
    """Rebuild views, and make every reader start over.

    Run this after you restore a backup.
    """
    if bool(names) == every:
        raise BadParameter("name views or pass --all, one of the two.", param_hint="NAME")

    async def work(views: Views, _: Database) -> int:
        await views.reset(names or None, lose_history=lose_history)
        return len(set(names) if names else await views.list())

    count = with_views(uri, database, config, work)
    say(f"Reset {counted(count, 'view')}. A daemon rebuilds each, and its readers start over.")
