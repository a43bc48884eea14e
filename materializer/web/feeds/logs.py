"""Finding the change log that has a view's rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

from materializer.client.reports import Report, read_report, read_reports, unknown
from materializer.errors import MaterializerError
from materializer.plan.order import option_that_clients_lack
from materializer.records import TARGETS, VIEWS
from materializer.targets.naming import partition_in
from materializer.tasks import together
from materializer.views.declared import digest_of
from materializer.views.readers import Readers, readers_of, stored_form
from materializer.web.responses import Refusal
from storage.log import Log
from storage.reading.query import row_path
from storage.server.driver import Database, Document, aggregate, bookkeeping, find
from storage.values.decoded import pack_id
from storage.values.keys import canonical
from storage.values.raw import Wrapped

ITS_OWN = object()
"""As a partition: whichever the view has rows of. Only the operator asks for it."""

_READINGS = count()
_HELD = ("_id", "owner", "order", "collation")


@dataclass(frozen=True)
class Location:
    target: str
    partition: Any
    partition_field: str | None = None
    """If it is given, a read fails rather than give the rows that have this value in another field."""

    def log(self, db: Database) -> Log:
        return Log(db, self.target, self.partition, partition_field=self.partition_field)


def log_of(definition: Document, record: Document | None, partition: Any) -> Location | None:
    """The log with a view's rows for a partition, where None is that of a view without partitions.

    `definition` is the view's document, valid or not, and `record` is that of the target which it owns.
    It is None while there are no such rows, as when the target still has those of an earlier definition.
    """
    if (by := definition.get("partition_by")) is not None:
        if partition is ITS_OWN or partition is None:
            cause = "The view has rows for each of many partitions."
            raise Refusal(400, "bad_parameter", cause, "Choose one with `partition`.")
        if record is None or record.get("partition_by") != by:
            return None
        return Location(record["target"], partition, by)
    if partition is not ITS_OWN and not _same(partition, definition.get("partition")):
        raise Refusal(403, "wrong_partition", "The view is not of that partition.", "Check the view's name.")
    if record is None or record["form"] != "versioned" or record.get("partition_by") is not None:
        return None
    if partition is ITS_OWN:
        return Location(record["target"], record["partition"])
    if not _same(partition, record["view_partition"]):
        return None
    return Location(record["target"], record["partition"], record["partition_field"])


def _same(one: Any, other: Any) -> bool:
    return pack_id(canonical(one)) == pack_id(canonical(other))


@dataclass(frozen=True)
class ViewFacts:
    """What serving a view's pages depends on."""

    name: str
    state: str
    digest: str
    record: Document | None
    definition: Document = field(compare=False)
    reading: int = field(compare=False)
    """Higher for facts that were read later."""
    stopped: frozenset[Wrapped] = frozenset()
    is_published: bool = False
    """Whether the target has only rows that are meant for the present `readers`."""
    together: str | None = None
    """The group in whose commits it takes part."""

    @cached_property
    def order(self) -> Document | None:
        """The view's last `$sort`, in fields of the rows, with its collation, if a client can sort by it."""
        if not (self.record and self.record.get("order")):
            return None
        if option_that_clients_lack(self.record.get("collation")):
            return None
        sort = [[row_path(path), direction] for path, direction in self.record["order"]]
        return {"sort": sort, "collation": self.record.get("collation")}

    def state_of(self, partition: Any) -> str:
        """Give the state that a reader sees. A stopped partition is `errored` only to its own readers."""
        return "errored" if self.has_stopped(partition) and self.state == "ok" else self.state

    def has_stopped(self, partition: Any) -> bool:
        return (
            bool(self.stopped) and partition is not ITS_OWN and pack_id(canonical(partition)) in self.stopped
        )

    def is_published_in(self, partition: Any) -> bool:
        withheld = map(partition_in, (self.record or {}).get("withheld", ()))
        return self.is_published and not any(_same(partition, each) for each in withheld)

    @cached_property
    def readers(self) -> Readers | None:
        return readers_of(self.definition)


async def read_facts(db: Database, name: str) -> ViewFacts:
    reading = next(_READINGS)
    report, records = await together(read_report(db, name), _records(db, [name]))
    return _facts(report, records, reading)


async def read_each_facts(db: Database, names: Sequence[str]) -> dict[str, ViewFacts | MaterializerError]:
    """Read the facts of several views, or for each that has none, the cause."""
    found: dict[str, ViewFacts | MaterializerError] = {}
    with suppress(MaterializerError):  # it comes again when each is read alone, and is then only that one's
        found |= await _read_many_facts(db, names)
    if missing := [name for name in names if name not in found]:
        for declared in await find(bookkeeping(db, VIEWS), {"_id": {"$in": missing}}, projection=["_id"]):
            try:
                found[declared["_id"]] = await read_facts(db, declared["_id"])
            except MaterializerError as error:
                found[declared["_id"]] = error
    return {name: found.get(name) or unknown(name) for name in names}


async def _read_many_facts(db: Database, names: Sequence[str]) -> dict[str, ViewFacts]:
    """Read the facts of those views whose definitions a majority of the replica set has."""
    reading = next(_READINGS)
    reports, records = await together(read_reports(db, names), _records(db, names))
    return {name: _facts(report, records, reading) for name, report in reports.items()}


async def still_hold(db: Database, views: Sequence[ViewFacts]) -> set[str]:
    """Name those with the same definition, order and target. A view with no readers could take that."""
    places = {view.name: view.record["_id"] for view in views if view.record}
    owned = [{"$match": {"_id": {"$in": list(places.values())}}}, {"$project": dict.fromkeys(_HELD, 1)}]
    pipeline: list[Document] = [
        {"$match": {"_id": {"$in": list(places)}}},
        {"$replaceWith": {"definition": "$$ROOT"}},
        {"$unionWith": {"coll": TARGETS, "pipeline": owned}},
    ]
    found = await aggregate(bookkeeping(db, VIEWS), pipeline, readConcern={"level": "majority"})
    digests = {
        each["definition"]["_id"]: digest_of(each["definition"]) for each in found if "definition" in each
    }
    held = [_held_by(each) for each in found if "definition" not in each]
    return {
        view.name
        for view in views
        if view.digest == digests.get(view.name) and view.record and _held_by(view.record) in held
    }


def _held_by(record: Document) -> list[Any]:
    return list(map(record.get, _HELD))


async def _records(db: Database, names: Sequence[str]) -> dict[str, Document]:
    records = await find(bookkeeping(db, TARGETS), {"owner": {"$in": list(names)}})
    return {record["owner"]: record for record in records}


def _facts(report: Report, records: dict[str, Document], reading: int) -> ViewFacts:
    name, definition = report.name, report.definition
    status = report.status()
    stopped = frozenset(pack_id(canonical(partition)) for partition in status.stopped)
    record = records.get(name)
    is_published = record is not None and _is_published(report, record)
    group = report.together if report.is_joined else None
    return ViewFacts(
        name, status.state, digest_of(definition), record, definition, reading, stopped, is_published, group
    )


def _is_published(report: Report, record: Document) -> bool:
    if "readers" not in record:  # no daemon that writes this field has opened the view yet
        return report.is_current and report.stored["state"] in ("ok", "paused")
    return bool(record["readers"] == stored_form(readers_of(report.definition)))
