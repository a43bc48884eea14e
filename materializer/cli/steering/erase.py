"""`materializer erase`."""

from typing import Annotated

from typer import Option

from materializer.cli.confirming import Yes, confirm
from materializer.cli.connection import with_views
from materializer.cli.options import Config, DatabaseName, Name, Timeout, Uri
from materializer.cli.output import counted, say
from materializer.client import Erasure


def erase(
    name: Name,
    where: Annotated[
        str,
        Option("--where", metavar="FILTER", help="A query on the rows' fields, such as '{user: 42}'."),
    ],
    yes: Yes = False,
    timeout: Timeout = None,
    uri: Uri = None,
    database: DatabaseName = None,
    config: Config = None,
) -> None:
    """Delete the frozen rows that match a filter, for good. Readers get tombstones."""

    def run(*, dry_run: bool) -> Erasure:
        return with_views(
            uri, database, config, lambda views, _: views.erase(name, where, dry_run=dry_run, timeout=timeout)
        )

    found = run(dry_run=True)
    say(f"The filter matches {counted(found.erased, 'frozen row')} of {name}.")
    if found.erased:
        if not yes:
            confirm("They cannot be computed again. Erase them?", "Nothing was erased.")
        found = run(dry_run=False)
        say(f"Erased {counted(found.erased, 'row')}.")
    if found.not_frozen:
        say(
            f"It also matches {counted(found.not_frozen, 'row')} not yet frozen, which erase leaves. "
            "Delete their documents from the source."
        )
