"""Putting a collection that the server has filled with rows in the place of a view's empty target.

Only a collection that the view made is ever replaced, and only while nobody has hung anything on it that
would be lost. Its indexes are built on the filled one too.
"""

from pymongo import IndexModel
from pymongo.errors import OperationFailure

from materializer.targets.target import Target
from materializer.targets.versioned import VersionedTarget
from storage import default_row_key
from storage.log import collection_uuid, list_indexes
from storage.server.driver import MAJORITY, Database, aggregate, bookkeeping, list_collections
from storage.server.faults import is_transient
from storage.server.indexes import build_indexes
from storage.server.transaction import Transact


async def can_replace(target: Target) -> bool:
    """Whether the server can make the target's rows, and replacing the collection would lose nothing."""
    view, plan = target.view, target.plan
    is_plain = target.placement.row_key is default_row_key and plan.identity.kind != "content"
    if not isinstance(target, VersionedTarget) or not is_plain or target.placement.form.scope or view.freeze:
        return False
    info = (await list_collections(target.db, [view.target])).get(view.target)
    if info is None or collection_uuid(info) != target.own_uuid or info["options"]:
        return False
    if not (await target.is_unwritten() and await target.is_empty()):
        return False
    if plan.setting.sharded and (await target.db.command("collStats", view.target))["sharded"]:
        return False
    return not await _has_search_indexes(target)


async def copy_indexes(target: Target, filled: str) -> None:
    """Give the filled collection those indexes of the target that it lacks."""
    indexes = await list_indexes(target.db, target.view.target)
    models = [IndexModel(list(each.pop("key").items()), **each) for each in indexes if each["name"] != "_id_"]
    await build_indexes(target.db, filled, models)


async def has_indexes(target: Target, filled: str) -> bool:
    """Whether the filled collection has every index of the target. Unlike copying, this cannot create it."""
    own = await list_indexes(target.db, filled)
    return all(each in own for each in await list_indexes(target.db, target.view.target))


async def replace(target: Target, filled: str, uuid: str, rows: int, transact: Transact) -> bool:
    """Gives whether the target then has the filled rows, and may commit them as its own."""
    assert isinstance(target, VersionedTarget)
    await rename(target.db, filled, target.view.target)
    return await target.adopt(uuid, rows, transact)


async def rename(db: Database, old: str, new: str) -> None:
    """A collection that has the new name is dropped."""
    await db.client.admin.command(
        "renameCollection",
        f"{db.name}.{old}",
        to=f"{db.name}.{new}",
        dropTarget=True,
        writeConcern=MAJORITY.document,
    )


async def _has_search_indexes(target: Target) -> bool:
    try:
        return bool(await aggregate(bookkeeping(target.db, target.view.target), [{"$listSearchIndexes": {}}]))
    except OperationFailure as error:
        if is_transient(error):
            raise
        return False  # a server with no search refuses the stage
