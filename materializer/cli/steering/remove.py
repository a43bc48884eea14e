"""`materializer remove`."""

from typing import Annotated

from typer import Option

from materializer.cli.connection import with_views
from materializer.cli.options import Config, DatabaseName, Name, Uri
from materializer.cli.output import say
from materializer.client import Views
from materializer.client.administration import record_to_purge
from materializer.deploy.changes import left_behind
from materializer.deploy.declared import read_declared, readers_of
from materializer.errors import ViewError
from storage.server.driver import Database


def remove(
    name: Name,
    purge: Annotated[
        bool, Option("--purge", help="Also delete its rows, and unset the fields of its `into`.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Purge even rows that other views read.")] = False,
    uri: Uri = None,
    database: DatabaseName = None,
    config: Config = None,
) -> None:
    """Delete a view's definition. Its rows stay in the target, and the fields of its `into` stay too.

    With --purge it also finishes an interrupted purge, and deletes the rows of a view that is already gone.
    """

    async def work(views: Views, db: Database) -> list[str]:
        declared = await read_declared(db)
        if purge and name not in declared and (left := await record_to_purge(db, name)):
            declared[name] = {"_id": name, "target": left["target"], "partition": left["view_partition"]}
        readers = (await readers_of(db, [name], declared))[name]
        if purge and readers and not force:
            raise ViewError(
                f"The rows of {name!r} are read by {', '.join(map(repr, readers))}, "
                "which would lose them too.",
                "Remove or edit those views first, leave out --purge, or pass --force.",
            )
        await views.remove(name, purge=purge)
        return readers

    readers = with_views(uri, database, config, work)
    if not purge:
        say(f"Removed {name}. {left_behind(readers)}")
    elif readers:
        say(f"Removed {name} and its rows, which were read by {', '.join(map(repr, readers))}.")
    else:
        say(f"Removed {name} and its rows.")
