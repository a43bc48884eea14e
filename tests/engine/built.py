"""Telling what the server has built, and comparing tables."""

import re
from collections import Counter
from contextlib import asynccontextmanager

import bson

from materializer import Views
from materializer.pipeline.stages import all_stages
from materializer.pipeline.tags import TAG
from materializer.records import BUILDS
from storage.values.keys import canonical
from tests.engine.kinds import tables

_WRITTEN = {*"abtnvde", "org"}


@asynccontextmanager
async def built_by_the_server(db):
    """Gives a set, which after the block has the names of the collections that builds have put in place."""
    names = set()
    renames = {"operationType": "rename", "ns.coll": {"$regex": f"^{BUILDS}"}}
    async with await db.watch([{"$match": {"$or": [renames, {"ns.coll": "end_of_block"}]}}]) as events:
        yield names
        await db.end_of_block.insert_one({})
        async for event in events:
            if event["operationType"] != "rename":
                break
            names.add(event["to"]["coll"])


async def contents(db, name, view, movable=()):
    """The documents of each table of a view, without what is left open, as the place of `movable` fields."""
    found, left_open = {}, set()
    for collection in (await Views(db).explain(name)).collections:  # a field that is not read is not followed
        left_open |= _WRITTEN - set(collection.fields or _WRITTEN)
    # A join finds its documents in no set order, and a `$densify` gives its ties in none, unless that shows.
    if any(stage in str(view["pipeline"]) for stage in ("$lookup", "$densify")):
        left_open |= {"place", "of"}
    # A table has only some fields, so the server may not read the old value of one that a stage sets.
    movable = {
        *movable,
        f"{TAG}_tie",
        *(field for stage in all_stages(view["pipeline"]) for field in stage.get("$set", ())),
    }
    names = await tables(db, name)
    # An earlier group may give a later one any spelling of its key, so only the first has fixed encodings.
    groups = {int(match[1]): table for table in names if (match := re.search(r"\.groups(\d+)$", table))}
    later_groups = [groups[number] for number in sorted(groups)[1:]]
    for table in names:
        fields = {"encodings": 0} if table in later_groups else None
        documents = await db[table].find({"_id": {"$ne": "table"}}, fields).to_list()
        if table.rpartition(".")[2].startswith("probes"):  # a search finds its documents in no set order
            entries = ((each.get("id", each["_id"])["k"], each["probes"]) for each in documents)
            documents = [{"key": key, "probe": probe} for key, probes in entries for probe in probes]
        found[table.rpartition(".")[2]] = Counter(
            _settled(_without(each, left_open, movable), "collation" in view) for each in documents
        )
    return found


def difference_of(stepped, built):
    if stepped.keys() != built.keys():
        return f"the tables are {sorted(stepped)} and {sorted(built)}"
    for table in sorted(stepped):
        if stepped[table] != built[table]:
            sides = [
                sorted(map(bson.decode, one[table] - other[table]), key=str)[:2]
                for one, other in ((stepped, built), (built, stepped))
            ]
            return f"in {table}, only steps made {sides[0]}, and only the build {sides[1]}"
    return None


def _without(value, names, movable):
    if not isinstance(value, dict):
        return value
    in_order = sorted(value, key=lambda name: name if name in movable else "")
    return {name: _without(value[name], names, movable) for name in in_order if name not in names}


def _settled(document, is_collated):
    """A group may show any of its encodings of a value, and its sets and its tally have no order."""
    if "id" in document:
        del document["_id"]
    if "encodings" in document and "row" not in document:  # it counts rows, which may be spelled in any way
        rows = (bson.decode(row) for row, count in document["encodings"] for _ in range(count))
        document["encodings"] = sorted(bson.encode(_plain(row, is_collated)) for row in rows)
    if "row" in document:
        document["encodings"] = sorted(document.get("encodings", ()))
        document["row"] = {
            name: sorted(
                (_plain(item, is_collated) for item in value), key=lambda item: bson.encode({"": item})
            )
            if isinstance(value, list) and name != "_id"
            else value
            for name, value in document["row"].items()
        }
    return bson.encode(_plain(document, is_collated))


def _plain(value, is_collated):
    if isinstance(value, dict):
        return {name: _plain(item, is_collated) for name, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, is_collated) for item in value]
    return value.lower() if isinstance(value, str) and is_collated else canonical(value)
