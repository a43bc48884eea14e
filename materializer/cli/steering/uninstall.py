"""`materializer uninstall`."""

from typing import Annotated

from typer import Option

from materializer.cli.confirming import Yes, confirm
from materializer.cli.connection import with_views
from materializer.cli.options import Config, DatabaseName, Uri
from materializer.cli.output import counted, say
from materializer.client import uninstalling
from materializer.client.uninstalling import Installation


def uninstall(
    purge: Annotated[
        bool, Option("--purge", help="Also delete rows, frozen ones too, and owned fields.")
    ] = False,
    yes: Yes = False,
    uri: Uri = None,
    database: DatabaseName = None,
    config: Config = None,
) -> None:
    """List, and then remove, all views and everything that daemons have made in the database.

    The targets keep their rows, as plain documents. It refuses while a daemon runs.
    """
    found = with_views(uri, database, config, lambda _, db: uninstalling.survey(db))
    if not found:
        return say("The database has nothing that a daemon made.")
    _list(found, purge=purge)
    if not yes:
        confirm("This cannot be undone. Go on?", "Nothing was removed.")
    with_views(uri, database, config, lambda _, db: uninstalling.uninstall(db, purge=purge))
    return say("Uninstalled.")


def _list(found: Installation, *, purge: bool) -> None:
    fate = "lose their rows" if purge else "keep their rows, without _key, _seq and _ord"
    lists = {
        "These views are deleted:": found.views,
        "These collections are dropped:": found.collections,
        f"These targets {fate}:": [
            f"{name} ({counted(count, 'document')})" for name, count in found.targets.items()
        ],
        f"These fields of your documents {'are unset' if purge else 'keep their last values'}:": [
            f"{record.owned.qualified}: {', '.join(record.written)}" for record in found.fields
        ],
        "These former targets stay as they are, since an application has written to them:": found.taken_over,
    }
    for heading, names in lists.items():
        for line in [heading, *(f"  {name}" for name in names)] if names else ():
            say(line)
