"""`materializer failures`."""

from materializer.cli.connection import with_views
from materializer.cli.options import Config, DatabaseName, Json, Name, Partition, Uri
from materializer.cli.output import say, show_json, show_table, spelt


def failures(
    name: Name,
    partition: Partition = None,
    json: Json = False,
    uri: Uri = None,
    database: DatabaseName = None,
    config: Config = None,
) -> None:
    """List the documents, groups and rows that a view skips or has stopped at, and its late documents."""
    found = with_views(uri, database, config, lambda views, _: views.failures(name, partition=partition))
    if json:
        show_json([failure.document() for failure in found])
    elif found:
        rows = [
            (spelt(each.partition), each.kind, each.collection or "-", spelt(each.key), each.cause)
            for each in found
        ]
        start = all(each.partition is None for each in found)
        show_table(("PARTITION", "KIND", "COLLECTION", "KEY", "CAUSE")[start:], [row[start:] for row in rows])
    else:
        say(f"No document, group or row of {name} is known to fail.")
