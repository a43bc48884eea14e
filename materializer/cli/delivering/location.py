"""Finding the change log that a command names."""

from typing import Annotated

from typer import Option

from materializer.errors import ViewError
from materializer.web.access.grants import grant_for
from materializer.web.feeds.logs import Location, ViewFacts, read_facts
from storage.server.driver import CODEC, Database

# It stays text, because the view decides how it is converted.
PartitionText = Annotated[
    str | None,
    Option(
        metavar="VALUE", help="Which partition of a view with `partition_by`: a string, or Extended JSON."
    ),
]


async def locate(db: Database, name: str, partition: str | None) -> Location | None:
    """Find the view's target and partition, or return None if no daemon has opened the view yet."""
    view = await _facts(db, name)
    if partition is None and view.definition.get("partition_by") is not None:
        raise ViewError(
            f"The view {name!r} has rows for each of many partitions.",
            "Choose one with --partition, or pass --all-partitions.",
        )
    return grant_for(None, view, partition).location(view)


async def locate_all(db: Database, name: str) -> Location | None:
    """Find the target that has all partitions of a view. The location has no partition."""
    view = await _facts(db, name)
    if (by := view.definition.get("partition_by")) is None:
        raise ViewError(f"The view {name!r} has no `partition_by`.", "Leave out --all-partitions.")
    is_opened = view.record is not None and view.record.get("partition_by") == by
    return Location(view.record["target"], None) if view.record and is_opened else None


async def has_many_partitions(db: Database, name: str) -> bool:
    return (await _facts(db, name)).definition.get("partition_by") is not None


async def _facts(db: Database, name: str) -> ViewFacts:
    return await read_facts(db.with_options(codec_options=CODEC), name)
