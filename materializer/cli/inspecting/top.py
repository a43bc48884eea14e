"""`materializer top`."""

from typing import Annotated

from rich.text import Text
from typer import Option

from materializer.cli.connection import with_views
from materializer.cli.inspecting.status import state_of
from materializer.cli.options import Config, DatabaseName, Json, Uri
from materializer.cli.output import say, show_json, show_table, size
from materializer.client import Views
from materializer.client.disk import disk_bytes
from materializer.views.status import Status
from storage.server.driver import Database


def top(
    limit: Annotated[int, Option(metavar="VIEWS", min=1, help="How many views to show.")] = 20,
    json: Json = False,
    uri: Uri = None,
    database: DatabaseName = None,
    config: Config = None,
) -> None:
    """Rank views by the time that they have spent on the server in about the last minute."""

    async def read(views: Views, db: Database) -> tuple[list[Status], dict[str, int]]:
        first = sorted(await views.list(), key=lambda status: -status.load)[:limit]
        return first, await disk_bytes(db, first)

    ranked, on_disk = with_views(uri, database, config, read)
    if json:
        show_json([{**status.as_dict(), "disk_bytes": on_disk.get(status.name)} for status in ranked])
    elif ranked:
        headings = ("VIEW", "STATE", "LOAD", "SERVER TIME", "DOCUMENTS", "ON DISK", "COSTLIEST NODE")
        show_table(headings, (_row(status, on_disk.get(status.name)) for status in ranked))
    else:
        say("This database has no views. Declare one with `materializer apply FILE`.")


def _row(status: Status, on_disk: int | None) -> tuple[str | Text, ...]:
    numbered = enumerate(status.nodes, 1)
    number, costliest = max(numbered, key=lambda each: each[1]["server_seconds"], default=(0, None))
    return (
        status.name,
        state_of(status),
        f"{status.load:.1%}",
        f"{sum(node['server_seconds'] for node in status.nodes):,.1f} s",
        f"{sum(node['documents'] for node in status.nodes):,}",
        size(on_disk),
        f"{number}. {costliest['title']}" if costliest else "-",
    )
