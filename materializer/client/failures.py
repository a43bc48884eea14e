"""Reading what a view skips, and what came too late for its frozen rows."""

import shlex
import time
from collections.abc import Iterator
from typing import Any

from bson import Timestamp

from materializer.client.reports import Report
from materializer.into.record import read_record
from materializer.operators.base.keys import EVERY_KEY
from materializer.plan import FAILURES
from materializer.records import LEASES
from materializer.records.migrations import CURRENT_FAILURE
from materializer.records.table_names import table_name
from materializer.targets.naming import partition_in, prefix_of
from materializer.views.failure import Failure
from materializer.views.partition_text import partition_text
from storage.log import checked_partition
from storage.server.driver import Database, Document, aggregate, bookkeeping, find
from storage.values import raw


async def read_failures(db: Database, report: Report, partition: Any) -> list[Failure]:
    stopped = (
        [Failure.of(report.stored["failure"])] if report.is_current and report.stored.get("failure") else []
    )
    fields = ["checkpoint.tables", "checkpoint.freezing.late"]
    leases = await find(bookkeeping(db, LEASES), {"_id": report.name}, projection=fields)
    spans = (
        span for each in leases for span in each.get("checkpoint", {}).get("freezing", {}).get("late", ())
    )
    wanted = None if partition is None else prefix_of(raw.tagged(checked_partition(partition)))
    kept = await read_record(db, report.name) if "into" in report.stored else None
    refused = (
        [kept.failure(id_) for id_, each in kept.refused.items() if wanted in (None, each.tenant)]
        if kept
        else []
    )
    return [
        *stopped,
        *refused,
        *[failure for lease in leases for _, failure in await skipped_at(db, lease, None, partition)],
        *[
            each
            for span in spans
            if not wanted or span["prefix"] in (None, wanted)
            for each in _late(report.name, span)
        ],
    ]


def _late(name: str, span: Document) -> Iterator[Failure]:
    """The documents that a span names, and one entry for the rest."""
    partition = partition_in(span["prefix"]) if span["prefix"] else None
    dates = span["from"] if span["from"] == span["to"] else f"{span['from']} to {span['to']}"
    words = ["materializer", "refresh", "--thaw", "--from", span["from"], "--to", span["to"]]
    if span.get("is_unread"):
        del words[3:5]
    words += [] if partition is None else [f"--partition={partition_text(partition)}"]
    command = shlex.join([*words, *["--"] * name.startswith("-"), name])
    advice = f"Run `{command}`."
    if span.get("is_unread"):
        cause = f"Some changes could not be read, so late documents may be missing from rows before {dates}."
        yield Failure("late", None, None, f"{cause} {advice}")
        return
    if 1000 * time.time() > span["safe_until"]:
        advice = f"Other documents of theirs may have expired, so `{command}` will refuse."
    for collection, id_ in span["some"]:
        cause = f"It was written after the rows of {dates} had frozen. {advice}"
        yield Failure("late", collection, raw.loosely(id_)["k"], cause, partition)
    if rest := span["count"] - len(span["some"]):
        more = f"{rest:,} {'more ' * bool(span['some'])}{'writes' if rest > 1 else 'write'}"
        yield Failure(
            "late", None, None, f"{more} came after the rows of {dates} had frozen. {advice}", partition
        )


async def skipped_at(
    db: Database, lease: Document, time: Timestamp | None, partition: Any = None
) -> list[tuple[int, Failure]]:
    """Give what is skipped, each with the number of its node."""
    if "tables" not in lease.get("checkpoint", {}):
        return []
    table = bookkeeping(db, table_name(lease["checkpoint"]["tables"], FAILURES.name))
    stages: list[Document] = [
        {"$match": EVERY_KEY.on("_id")},
        CURRENT_FAILURE,
        {"$sort": {"node": 1, "key": 1}},
    ]
    if partition is not None:
        stages.append({"$match": {"partitions": prefix_of(raw.tagged(checked_partition(partition)))}})
    at = {"readConcern": {"level": "snapshot", "atClusterTime": time}} if time else {}
    return [(each["node"], Failure.of(each["failure"])) for each in await aggregate(table, stages, **at)]
