"""A snapshot's `list` is in the order that the server's own `aggregate` gives."""

import asyncio
import json
import random
from datetime import datetime

import pytest
from bson import Binary, Code, DatetimeMS, Decimal128, Int64, MaxKey, MinKey, ObjectId, Regex, Timestamp

from materializer.deploy.offline import explain_offline
from tests.javascript.test_client import HERE, node
from tests.support.harness import PATIENCE
from tests.web.site import listening

NUMBERS = [
    *(0, -1, 2, 10, 0.1, -0.0, 2.0**53, 1e300, float("nan"), float("inf"), float("-inf")),
    *(Int64(2**53 + 1), Int64(2**62), Int64(2**62 + 1), Int64(-(2**63))),
    *map(Decimal128, "0.1 2.00 10.000000000000000000001 1E+400 2E+400 -1E-400 NaN Infinity".split()),
]
TEXTS = ["", "a", "A", "B", "b", "ab", "a b", "ä", "z", "a10", "a9", "é", "e", "\ue000", "😀", "😁", "10"]
OTHERS = [
    *(None, True, False, MinKey(), MaxKey(), ObjectId("0f" * 12), ObjectId("a0" * 12), Code("f()")),
    *(datetime(1965, 1, 1), datetime(2026, 1, 1), DatetimeMS(2**62), Timestamp(5, 9), Timestamp(6, 1)),
    *(Binary(b"\xff"), Binary(b"\0\0"), Binary(b"\0", 5), Regex("a", "i"), Regex("a"), Regex("b")),
]
VIEWS = {
    "up": ({"v": 1}, None),
    "down": ({"v": -1}, None),
    "nested": ({"v.x": 1, "v.y": -1}, None),
    "nested_down": ({"v.x.y": -1, "text": 1}, None),
    "by_place": ({"v.0": 1}, None),
    "english": ({"text": 1}, {"locale": "en_US", "strength": 2, "numericOrdering": True}),
    "swedish": ({"text": -1}, {"locale": "sv", "caseFirst": "upper"}),
    "phonebook": ({"text": 1}, {"locale": "de@collation=phonebook", "strength": 1}),
}


def value(chance, depth=0):
    kind = chance.randrange(7 if depth < 3 else 3)
    if kind < 3:
        return chance.choice([NUMBERS, TEXTS, OTHERS][kind])
    if kind < 5:
        return {name: value(chance, depth + 1) for name in chance.sample("xy", chance.randrange(3))}
    return [value(chance, depth + 1) for _ in range(chance.randrange(4))]


def document(chance):
    return {"text": chance.choice(TEXTS), **({"v": value(chance)} if chance.random() > 0.05 else {})}


def is_sortable(value):
    """The server refuses to sort by two paths that lead through different arrays."""
    if isinstance(value, list):
        return all(map(is_sortable, value))
    return not (isinstance(value, dict) and all(isinstance(value.get(name), list) for name in "xy"))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.first_case
async def test_the_list_follows_the_last_sort_through_changes(harness, db, seed):
    chance = random.Random(seed)
    documents = (each for each in iter(lambda: document(chance), None) if is_sortable(each.get("v")))
    await db.orders.insert_many({"_id": number, **next(documents)} for number in range(300))
    daemon = await harness.start()
    for name, (sort, collation) in VIEWS.items():
        await harness.declare([{"$sort": sort}], name=name, **({"collation": collation} if collation else {}))
    async with (
        listening(daemon, db) as http,
        node(HERE / "lister.mjs", http.base_url, *VIEWS) as lister,
        db.client.start_session() as session,
    ):
        for _ in range(3):
            for number in chance.sample(range(320), 15):
                await db.orders.replace_one({"_id": number}, next(documents), upsert=True, session=session)
            await db.orders.delete_many({"_id": {"$in": chance.sample(range(320), 5)}}, session=session)
            lister.stdin.write(f"{session.operation_time.time}.{session.operation_time.inc}\n".encode())
            lists = json.loads(await asyncio.wait_for(lister.stdout.readline(), PATIENCE))
            for listed, (name, (sort, collation)) in zip(lists, VIEWS.items(), strict=True):
                rows = await db.orders.aggregate([{"$sort": {**sort, "_id": 1}}], collation=collation)
                expected = {row["_id"]: row for row in await rows.to_list()}
                misplaced = [
                    (expected.get(a), expected[b]) for a, b in zip(listed, expected, strict=True) if a != b
                ]
                assert not misplaced, name


@pytest.mark.soak
async def test_the_list_has_the_servers_order_or_the_daemon_gives_none(harness, db):
    texts = [*"cote côte coté côté a-b ab aB Ab \uff41b a-c".split(), "a b", "a c"]
    years = [
        {"b": 1, "2024": 2},
        {"b": 2, "2024": 1},
        {"10": 1, "9": 2},
        {"10": 2, "9": 1},
        {"~9": 0},
        {"a": 1},
    ]
    await db.orders.insert_many(
        {"_id": number, "text": text, "v": years[number % 6]} for number, text in enumerate(reversed(texts))
    )
    shifted = {"locale": "en", "alternate": "shifted"}
    given = {
        "years": ("v", {"locale": "simple"}),
        "canadian": ("text", {"locale": "fr_CA", "backwards": True}),
        "shifted": ("text", {**shifted, "maxVariable": "punct"}),
        "case_level": ("text", {"locale": "en", "strength": 2, "caseLevel": True, "maxVariable": "space"}),
        "case_before_width": ("text", {"locale": "en", "caseLevel": True}),
    }
    withheld = {
        "backwards": {"locale": "fr", "backwards": True},
        "maxVariable": {**shifted, "maxVariable": "space"},
        "strength": {**shifted, "strength": 4},
    }
    views = given | {option: ("text", collation) for option, collation in withheld.items()}
    daemon = await harness.start()
    for name, (field, collation) in views.items():
        await harness.declare([{"$sort": {field: 1}}], name=name, collation=collation)
    async with (
        listening(daemon, db) as http,
        node(HERE / "lister.mjs", http.base_url, *views) as lister,
        db.client.start_session() as session,
    ):
        await db.orders.insert_one({"_id": 99, "text": "b", "v": {"b": 1, "7": 0}}, session=session)
        lister.stdin.write(f"{session.operation_time.time}.{session.operation_time.inc}\n".encode())
        lists = json.loads(await asyncio.wait_for(lister.stdout.readline(), PATIENCE))
        expected = {name: sorted(lists[0]) for name in withheld}
        for name, (field, collation) in given.items():
            rows = await db.orders.aggregate([{"$sort": {field: 1, "_id": 1}}], collation=collation)
            expected[name] = [row["_id"] for row in await rows.to_list()]
        assert dict(zip(views, lists, strict=True)) == expected
        for option in withheld:
            assert (await http.get(f"/views/{option}/changes")).json()["order"] is None
            advice = (await http.get(f"/views/{option}")).json()["explanation"]["advice"]
            assert any("cannot be given" in each and f"`{option}`" in each for each in advice)


@pytest.mark.parametrize(
    ("later", "lost"),
    [
        ([{"$project": {"name": 1}}], "total"),
        ([{"$set": {"total": {"$round": "$total"}}}], "total"),
        ([{"$unset": "name"}], "name"),
        ([{"$unset": "_id"}], "_id"),
        ([{"$project": {"sum": "$total", "name": 1}}], None),
        ([{"$group": {"_id": "$name"}}], None),
    ],
)
def test_explain_says_when_the_order_cannot_be_given(later, lost):
    pipeline = [{"$sort": {"total": -1, "name": 1, "_id": 1}}, {"$limit": 10}, *later]
    advice = explain_offline({"_id": "top", "source": "orders", "pipeline": pipeline}, "_part").advice
    told = [each for each in advice if "cannot be given" in each]
    assert [f"lack {lost!r}" in each for each in told] == ([True] if lost else [])
