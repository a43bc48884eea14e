"""`materializer wait`."""

from materializer.cli.choosing import All, SomeNames, check_choice, chosen
from materializer.cli.connection import with_views
from materializer.cli.options import Config, DatabaseName, Json, Timeout, Uri
from materializer.cli.output import show_json
from materializer.cli.progress import say_current, wait_for
from materializer.client import Views
from materializer.views.status import Status
from storage.server.driver import Database


def wait(
    names: SomeNames = None,
    every: All = False,
    timeout: Timeout = None,
    json: Json = False,
    uri: Uri = None,
    database: DatabaseName = None,
    config: Config = None,
) -> None:
    """Wait until views hold every write that was acknowledged before now.

    It waits through builds and for a daemon to appear, and fails for a view that is unknown, errored,
    paused or in a cycle.
    """
    check_choice(names, every=every)

    async def work(views: Views, _: Database) -> list[Status]:
        return await wait_for(views, await chosen(views, names), timeout)

    statuses = with_views(uri, database, config, work)
    if json:
        show_json([status.as_dict() for status in statuses])
        return
    for status in statuses:
        say_current(status)
