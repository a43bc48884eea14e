"""Random views on `orders` that join many documents, and read them through totals or pair by pair."""

from tests.engine.random_writes import COLLECTIONS

_FILTERS = [{"a": {"$ne": 1}}, {"v": {"$ne": 2}}, {"$expr": {"$gte": ["$a", "$b"]}}]


def one_to_many_view(random):
    first = [{"$match": random.choice(_FILTERS)}] if random.random() < 0.3 else []
    return {"pipeline": [*first, *random.choice([_grouped, _totals, _pairs, _pairs])(random)]}


def _join(random, local, *later, name="j", others=COLLECTIONS):
    spec, foreign = {"from": random.choice(others), "as": name}, random.choice(["a", "b", "n.x"])
    filters = [{"$match": random.choice(_FILTERS)}] if random.random() < 0.3 else []
    if random.random() < 0.6:
        inner = {"pipeline": [*filters, *later]} if filters or later else {}
        return {"$lookup": {**spec, "localField": local, "foreignField": foreign, **inner}}
    equal = {"$match": {"$expr": {"$eq": [f"${foreign}", "$$it"]}}}
    return {"$lookup": {**spec, "let": {"it": f"${local}"}, "pipeline": [equal, *filters, *later]}}


def _grouped(random):
    totals = {"count": {"$sum": 1}, "mean": {"$avg": "$v"}, "last": {"$max": "$d"}}
    by_month = [{"$group": {"_id": {"$month": "$d"}, **totals}}, {"$sort": {"_id": -1}}]
    inner = random.choice([[{"$group": {"_id": None, **totals}}], by_month, [*by_month, {"$limit": 1}]])
    after = random.choice([[], [{"$unwind": "$j"}, {"$group": {"_id": "$b", "n": {"$sum": "$j.count"}}}]])
    return [_join(random, random.choice(["_id", "a", "n.x"]), *inner), *after]


def _totals(random):
    totals = {"count": {"$size": "$j"}, "sum": {"$sum": "$j.v"}, "mean": {"$avg": "$j.v"}}
    totals |= {"first": {"$min": "$j.d"}, "last": {"$max": "$j.d"}}
    totals = dict(random.sample(sorted(totals.items()), random.randint(1, 4)))
    ends = [
        [{"$project": totals}],
        [{"$set": totals}, {"$unset": "j"}],
        [{"$group": {"_id": "$b", "joined": {"$sum": {"$size": "$j"}}}}],
    ]
    return [_join(random, random.choice(["_id", "a", "b"])), *random.choice(ends)]


def _pairs(random):
    inner = random.choice([[], [], [{"$set": {"v": {"$sum": ["$v", 1]}}}]])
    stages = [_join(random, "_id", *inner, others=COLLECTIONS[1:]), {"$unwind": "$j"}]
    if random.random() < 0.6:
        stages += [_join(random, random.choice(["j._id", "j.b"]), name="k"), {"$unwind": "$k"}]
    key = random.choice(["$_id", "$a", "$j.b", {"one": "$b", "many": "$k.a"}])
    return [
        *stages,
        {"$group": {"_id": key, "pairs": {"$sum": 1}, "v": {"$sum": "$j.v"}, "d": {"$max": "$k.d"}}},
    ]
