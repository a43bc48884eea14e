"""A view must not read an input half written, also if it does not follow that input."""

from collections import defaultdict
from collections.abc import Sequence

from bson import Timestamp

from materializer.daemon.registry import Spec
from materializer.feed.snapshots import Snapshot
from storage.log import LOGS, LogState, log_id
from storage.server.driver import Database, Document
from storage.values import raw


async def are_finished(db: Database, inputs: Sequence[Spec], cut: Timestamp) -> bool:
    if not inputs:
        return True
    logs = [(_log_of(spec), spec) for spec in inputs]
    ids = [f"{log}/{kind}" for log, _ in logs for kind in ("head", "mark")]
    found: defaultdict[str, list[Document]] = defaultdict(list)
    for document in map(raw.loosely, await Snapshot(db, cut).read(LOGS, [{"$match": {"_id": {"$in": ids}}}])):
        found[document["_id"].partition("/")[0]].append(document)
    # An input that cannot run and never has is just a collection, and is not worth waiting for.
    return all(LogState.of(found[log]).finished or not (found[log] or spec.runs) for log, spec in logs)


def _log_of(spec: Spec) -> str:
    assert spec.declared is not None
    return spec.placement.id if spec.placement else log_id(spec.declared.target, spec.declared.partition)
