"""Under `partition_by`, a failure stops only the partitions that it is in.

The key that fails is skipped, so the tables go on following the source. The target takes no change to the
rows of a *stopped* partition, which keeps them and their `as_of`. When an entry that stops it goes, all of
the partition's rows are compared again.
"""

from collections.abc import Collection, Iterable

from bson import MaxKey

from materializer.engine.context import StepContext
from materializer.engine.rows import key_of_row
from materializer.operators.base.context import gather_keys
from materializer.operators.base.key_spaces import StoredKeys
from materializer.operators.base.keys import KeyRange, Keys
from materializer.operators.base.operator import Dirtied, Everything, Subject
from materializer.operators.base.queries import Query
from materializer.pipeline.partitions import PARTITION
from materializer.pipeline.stages import Pipeline
from materializer.targets.naming import group_key, partition_in, prefix_of, value_in
from materializer.targets.partitioned import PartitionedTarget
from materializer.targets.target import Target
from storage.values import raw
from storage.values.keys import plain_key
from storage.values.raw import Key, Tagged
from storage.writing.change import removal


async def partitions_of(context: StepContext, subject: Subject) -> tuple[Subject, list[str] | None]:
    """The subject as the user's pipeline has it, and the prefixes of its partitions; None if it is of all."""
    plan, value = context.plan, raw.unwrap(subject.value)
    assert plan.partitioning is not None
    if subject.kind == "row":
        partition, own = raw.items(value)
        return subject._replace(value=raw.wrap(own)), [prefix_of(partition)]
    if subject.kind == "document":
        if subject.collection is None or subject.collection in plan.unpartitioned:
            return subject, None
        head = plan.scans[subject.collection]
        stages = [*plan.partitioning.spreading, {"$replaceWith": f"${PARTITION}"}]
        [query] = head.queries(Keys([raw.canonical(subject.value)]), context.pending)
        return subject, _valid(raw.fields(each)[b"v"] for each in await context.read(query.then(stages)))
    parts = raw.fields(raw.inner(value)) if raw.kind_of(value) == raw.DOCUMENT else {}
    if PARTITION.encode() not in parts:
        return subject, None
    partition = raw.fields(raw.inner(parts[PARTITION.encode()]))[b"v"]
    return subject._replace(value=raw.wrap(parts[b"k"])), _valid([partition])


async def rows_of(context: StepContext, target: Target, prefixes: Collection[str]) -> Dirtied:
    """The keys of the last node under which these partitions have rows, or should have."""
    keys, found = context.plan.nodes[-1].head.keys, set[Key]()
    assert isinstance(keys, StoredKeys) and isinstance(target, PartitionedTarget)
    for prefix in prefixes:
        for row in await target.names_in(prefix):
            # A row that was kept from another definition is found, and removed, by the text of its key.
            text = raw.tagged(plain_key(removal(row).key or ""))
            found.add(key_of_row(context, target, row) or group_key(prefix, text))
        every = _keys_in(prefix, are_groups=context.plan.rows_by == "group")
        stages: Pipeline = [{"$match": every.on(keys.field)}, {"$replaceWith": f"${keys.field}"}]
        query = Query(keys.table.alias, stages, overlaid=True, collation=keys.collation)
        if not await gather_keys(context, query, found):
            return Everything("too_many_changes")
    return found


def _keys_in(prefix: str, *, are_groups: bool) -> KeyRange:
    last = raw.tagged(MaxKey())
    if are_groups:
        return KeyRange(group_key(prefix), group_key(prefix, last))
    return KeyRange(*(raw.key_of(raw.array([value_in(prefix), *rest])) for rest in ([], [last])))


def _valid(values: Iterable[Tagged]) -> list[str]:
    return [prefix for prefix in map(prefix_of, values) if partition_in(prefix) is not None]
