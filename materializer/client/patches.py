"""Working out the patch that makes an input's stored rows right for a time."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bson import Timestamp

from materializer.client.compared_rows import without_partition
from materializer.client.overlay import MOST_BYTES, Patch, too_far_behind
from materializer.client.snapshots import read_at
from materializer.client.verify import Comparison, digest
from materializer.pipeline.analysis.identity import NoIdentity
from materializer.pipeline.effects import paths_read
from materializer.pipeline.expressions import WHOLE
from materializer.pipeline.stages import all_stages, collection_of, name_of
from materializer.plan import Plan
from materializer.targets.naming import Naming
from storage import default_row_key
from storage.server.driver import Database, Document
from storage.values import raw

_NUMBERS_AND_KEY = frozenset({"_seq", "_ord", "_key"})


async def patch_between(
    db: Database, target: str, rows: list[Document], as_of: Timestamp, stored_at: Timestamp
) -> Patch:
    """Give what turns the documents that the stages `rows` select at `as_of` into those at `stored_at`."""
    stale = {digest(each): raw.stored_id(each) async for each in read_at(db, target, rows, as_of)}
    fresh, size = [], 0
    async for stored in read_at(db, target, rows, stored_at):
        if stale.pop(digest(stored), None) is None:
            fresh.append(stored)
            if (size := size + len(stored)) > MOST_BYTES:
                raise too_far_behind(target)
    return Patch(list(stale.values()), fresh)


def corrected(patch: Patch, comparison: Comparison, plan: Plan, record: Document) -> Patch:
    """Put the rows that an input's pipeline gives in place of the stored ones that differ from them.

    Raises `NoIdentity` unless each row tells the `_id` under which it is stored.
    """
    identity = plan.identity
    if identity.kind not in ("own", "fields", "single") or identity.repeats or plan.setting.has_own_row_key:
        raise NoIdentity
    naming, computed = Naming(identity, default_row_key), []
    for expected in (expected for expected, _ in comparison.differences if expected):
        value, form = without_partition(expected, record)
        row = naming.occurrence(value, 1)
        computed.append(form.store_raw(row.key, form.stored_id_raw(row.key, row.identity), value))
    wrong = {each for _, stored in comparison.differences if stored for each in comparison.stored_ids[stored]}
    sound = [each for each in patch.fresh if raw.stored_id(each) not in wrong]
    return Patch([*patch.stale, *wrong], [*sound, *computed], comparison.composed)


def can_stand_in(plan: Plan, target: str, reader: Plan) -> bool:
    """Whether the rows that `plan` gives serve a reader as well as stored ones, with numbers and a stamp."""
    if (fields := reader.inputs[target].fields) is not None:
        return not fields & {*_NUMBERS_AND_KEY, plan.stamp}
    # Whole documents may pass through, since a row loses the bookkeeping at its top level.
    stages = list(all_stages(reader.as_written))
    is_joined = any(collection_of(each) == target and name_of(each) != "$unionWith" for each in stages)
    paths = {path for each in stages for path in paths_read(each)}
    is_read = WHOLE in paths or any(path[0] in _NUMBERS_AND_KEY for path in paths)
    return not (plan.stamp or is_joined or is_read)


async def under_collation(
    db: Database, target: str, patch: Patch, as_of: Timestamp, collation: Mapping[str, Any]
) -> Patch:
    """Add the documents that are left out only because the collation holds their `_id` to be a stale one."""
    if patch.size > MOST_BYTES:
        raise too_far_behind(target)
    stale, alike = set(patch.stale), [{"$match": patch.stale_documents}]
    found = [each async for each in read_at(db, target, alike, as_of, collation=collation)]
    return replace(patch, fresh=[*patch.fresh, *(each for each in found if raw.stored_id(each) not in stale)])
