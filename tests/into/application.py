"""An application that writes at random to both sides of some views with `into`, owned fields included."""

import asyncio
import signal

import bson

from materializer.daemon.assignment import assign
from materializer.records import DAEMONS, INTO
from materializer.records.heartbeats import members
from storage.server.driver import RAW
from tests.into.blog import COUNTS, NAMES
from tests.support.harness import PATIENCE, eventually
from tests.support.oracle import aggregate, for_partition

SIZE, SHOPS = 12, ("a", "b")
VIEWS = [
    COUNTS,
    NAMES,
    {
        "_id": "authors",
        "source": "customers",
        "pipeline": [{"$project": {"_id": 0, "author": "$_id", "by": {"name": "$name", "tier": "$tier"}}}],
        "into": {"collection": "posts", "on": ["author"], "default": {"by.name": "nobody"}},
    },
    {
        "_id": "stars",
        "source": "comments",
        "partition_by": "shop",
        "pipeline": [{"$group": {"_id": "$post", "best": {"$max": "$stars"}}}],
        "into": {"collection": "posts"},
    },
]
OWNED = {
    "counts": ["commentCount"],
    "names": ["customerName"],
    "authors": ["by.name", "by.tier"],
    "stars": ["best"],
}
_MISSING = object()


def _document(random, collection):
    some, value = (
        random.randrange(SIZE + 2),
        lambda: random.choice([0, 1, 1.0, bson.Int64(1), "x", "X", None, [1]]),
    )
    fields = {
        "comments": {"post": some, "stars": random.randrange(5), "shop": random.choice(SHOPS)},
        "customers": {"name": value(), "tier": value()},
        "orders": {"customer": some, "note": value(), "customerName": value()},
        "posts": {
            "author": some,
            "shop": random.choice(SHOPS),
            "title": value(),
            "commentCount": value(),
            "best": value(),
            "by": {"name": value(), "mine": value()},
        },
    }[collection]
    return {name: each for name, each in fields.items() if random.random() < 0.85}


async def write(db, random):
    """Make some writes, in a transaction or not. Each collection has a twin that gets only these."""
    writes = []
    for _ in range(random.randint(1, 4)):
        collection = random.choice(["comments", "comments", "customers", "orders", "posts", "posts"])
        which = {"_id": random.randrange(SIZE * (3 if collection == "comments" else 1))}
        document = _document(random, collection)
        name = random.choice([*document, "other"])
        writes.append(
            (
                collection,
                *random.choice(
                    [
                        ("replace_one", which, document, True),
                        ("replace_one", which, document, True),
                        ("update_one", which, {"$set": {name: document.get(name)}}),
                        ("update_one", which, {"$unset": {name: ""}}),
                        (
                            "update_many",
                            {"_id": {"$lte": which["_id"]}},
                            {"$set": {name: document.get(name)}},
                        ),
                        ("delete_one", which),
                    ]
                ),
            )
        )

    async def send(session=None):
        for collection, method, *arguments in writes:
            for name in (collection, f"twin_{collection}"):
                await getattr(db[name], method)(*arguments, session=session)

    if random.random() < 0.6:
        return await send()
    async with db.client.start_session() as session:
        return await session.with_transaction(send)


def _at(document, path):
    for name in path.split("."):
        document = document.get(name, _MISSING) if isinstance(document, dict) else _MISSING
    return document


def _exactly(value):
    return None if value is _MISSING else bson.encode({"v": value})


async def check(harness, db):
    for view in VIEWS:
        await harness.views.wait(view["_id"], timeout=4 * PATIENCE)
    for view in VIEWS:
        into, shops = view["into"], SHOPS if "partition_by" in view else [None]
        (on,), rows = into.get("on", ["_id"]), {}
        for shop in shops:
            result = await aggregate(db, for_partition(view, shop) if shop else view)
            rows |= {(shop, row[on]): row for row in result}
        async for document in db[into["collection"]].find():
            row = rows.get((document.get("shop") if shops[0] else None, document.get(on, _MISSING)))
            for path in OWNED[view["_id"]]:
                wanted = _at(row, path) if row else into.get("default", {}).get(path, _MISSING)
                assert _exactly(_at(document, path)) == _exactly(wanted), (view["_id"], document, row)
    others = [
        {"$unset": [path for paths in OWNED.values() for path in paths]},
        # Setting `by.name` makes `by`, and so its place among the fields is not the application's alone.
        {"$set": {"mine": "$by.mine"}},
        {"$unset": "by"},
        {"$sort": {"_id": 1}},
    ]
    for name in ("posts", "orders"):
        ours, twins = [
            await (await db[each].with_options(codec_options=RAW).aggregate(others)).to_list()
            for each in (name, f"twin_{name}")
        ]
        assert [each.raw for each in ours] == [each.raw for each in twins]


async def assert_idle(harness, db):
    """Through two further heartbeats, nothing is written to the documents or to the records."""
    beats, names = harness.db[DAEMONS], ["posts", "orders", INTO, "end"]
    watched = {"ns.db": {"$in": [db.name, harness.db.name]}, "ns.coll": {"$in": names}}
    async with await db.client.watch([{"$match": watched}]) as events:
        for _ in range(2):
            latest = max([each["expires"] async for each in beats.find()])
            await eventually(lambda latest=latest: beats.find_one({"expires": {"$gt": latest}}))
        await db.end.insert_one({})
        assert (await anext(events))["ns"]["coll"] == "end"


async def run(harness, db, daemons, random, *, rounds, lease, between=None):
    """Two daemons serve the views. In each round one is killed, or stalls past its lease, amid the writes.

    The application's collections are in `db`, which may be another database than the daemons'.
    """
    apart = {} if db.name == harness.db.name else {"source_database": db.name}
    for view in VIEWS:
        await harness.views.declare({**view, **apart}, force=True)
    running = [daemons.spawn(lease=lease), daemons.spawn(lease=lease)]
    for number in range(rounds):
        for daemon in running:
            await daemon.joined()
        for _ in range(20):
            await write(db, random)
        await check(harness, db)
        holders = {status.daemon for status in await harness.views.list()}
        victim = random.choice([each for each in running if each.id in holders] or running)
        for _ in range(random.randint(3, 10)):
            await write(db, random)
        victim.pause() if number % 2 else await victim.end(signal.SIGKILL)
        await asyncio.gather(*[between(db, random)] if between else [], _writing(db, random))
        await check(harness, db)
        if number % 2:
            victim.resume()
        elif number + 1 < rounds:
            running[running.index(victim)] = daemons.spawn(lease=lease)
        await _writing(db, random)
        await check(harness, db)
    for view in VIEWS:
        assert await harness.views.verify(view["_id"], timeout=4 * PATIENCE)
    await until_assigned(harness)  # a view that moves between daemons writes its record
    await check(harness, db)
    await assert_idle(harness, db)


async def _writing(db, random):
    for _ in range(15):
        await write(db, random)


async def until_assigned(harness):
    """Wait until each view is with the live daemon that all daemons would choose for it."""

    async def is_assigned():
        alive = {each["_id"]: each["queues"] for each in await members(harness.db) if each["alive"]}
        holders = {status.name: status.daemon for status in await harness.views.list()}
        families = {name: frozenset([name]) for name in holders}
        return holders == assign(dict.fromkeys(holders, "default"), families, alive)

    await eventually(is_assigned)
