"""Whether a collection can take a view's fields."""

from materializer.catalog.collections import facts_of
from materializer.errors import ViewError
from materializer.pipeline.analysis.given import overlap
from materializer.plan import Owned
from storage.log import tombstones_of
from storage.server.driver import Database, bookkeeping, list_collections, resolved

_KINDS = {"view": "a standard view", "capped": "capped", "timeseries": "a time series collection"}


async def refuse_unsuitable(documents_db: Database, owned: Owned) -> str | None:
    """Raise unless it is an ordinary collection of the application, or missing. Gives its UUID."""
    name = owned.collection
    listed = await list_collections(documents_db, [name, tombstones_of(name)])
    facts = facts_of(listed.get(name))
    if kind := "a storage or a view's target" if tombstones_of(name) in listed else _KINDS.get(facts.kind):
        raise ViewError(
            f"`into` names {name!r}, which is {kind}.", "Name an ordinary collection.", code="refused"
        )
    return facts.uuid


async def refuse_shard_key(documents_db: Database, owned: Owned) -> None:
    """Raise if the view would own a part of the shard key. It reads `config.collections`."""
    collections = bookkeeping(documents_db.client["config"], "collections")
    sharding = await resolved(collections.find_one({"_id": f"{documents_db.name}.{owned.collection}"}))
    for key in sharding["key"] if sharding else ():
        if path := next((each for each in owned.fields if overlap(each, key)), None):
            raise ViewError(
                f"`into` cannot own {path!r}, as {key!r} is in the shard key of {owned.collection!r}.",
                "Keep the value in another field.",
                code="refused",
            )
