"""Seeded graphs of views, and transactions on the collections under them.

Every document and every row has a small `key` and a `value`, so any view can read any other. Each pipeline
has one result, whatever the order of its input.
"""

from pymongo import DeleteOne, ReplaceOne, UpdateMany, UpdateOne

from materializer.pipeline.stages import collections_in

COLLECTIONS = ("usage", "credits", "rates")
TENANTS = ("a", "b")
IDS, _KEYS = 12, 4
_VIEWS = 7


def _grouped(random, accumulator, by="$key"):
    key = {"$mod": [{"$add": [{"$ifNull": ["$_id", 0]}, random.randrange(_KEYS)]}, _KEYS]}
    return [{"$group": {"_id": by, "value": {accumulator: "$value"}}}, {"$set": {"key": key}}]


def _less_joined(key="$key"):
    return {"$project": {"key": key, "value": {"$subtract": ["$value", {"$sum": "$joined.value"}]}}}


def _lookup(random, other, **more):
    field = random.choice(["key", "key", "_id"])
    return {"$lookup": {"from": other, "localField": "key", "foreignField": field, "as": "joined", **more}}


def _filter(random, others):
    kept = {"$ne": [{"$mod": ["$value", 3]}, random.randrange(3)]}
    return [{"$match": {"$expr": kept}}, {"$project": {"key": 1, "value": {"$add": ["$value", 1]}}}]


def _sums(random, others):
    return _grouped(random, "$sum", random.choice(["$key", "$key", None]))


def _maximum(random, others):
    return _grouped(random, "$max")


def _top(random, others):
    ranked = [{"$sort": {"value": -1, "key": 1, "_id": 1}}, {"$limit": random.randint(2, 4)}]
    return [*ranked, {"$project": {"key": 1, "value": 1}}]


def _join(random, others):
    return [_lookup(random, others[0]), _less_joined()]


def _summed_join(random, others):
    pairs = [_lookup(random, others[0]), {"$unwind": "$joined"}, _less_joined("$joined.key")]
    return [*pairs, *_grouped(random, "$sum")]


def _nested_join(random, others):
    return [_lookup(random, others[0], pipeline=_join(random, others[1:])), _less_joined()]


def _union(random, others):
    return [{"$unionWith": others[0]}, *_grouped(random, random.choice(["$sum", "$sum", "$max"]))]


def _search(random, others):
    search = {"startWith": "$key", "connectFromField": "key", "connectToField": "_id", "as": "joined"}
    return [{"$graphLookup": {"from": others[0], **search}}, _less_joined()]


_PIPELINES = (
    _filter,
    _sums,
    _sums,
    _maximum,
    _top,
    _join,
    _join,
    _summed_join,
    _nested_join,
    _union,
    _search,
)


def random_graph(random):
    """Views in an order in which each reads only earlier ones.

    The members of a group are neighbours in that order, so no other view lies between two of them.
    """
    first = random.randrange(_VIEWS - 1)
    groups = dict.fromkeys(range(first, first + random.randint(2, 3)), "one")
    if first >= 2 and random.random() < 0.5:
        groups |= dict.fromkeys(range(first - 2, first), "other")
    views = []
    for number in range(_VIEWS):
        fields = {"_id": f"view{number}"}
        if number in groups:
            fields["together"] = groups[number]
        if random.random() < 0.25:
            fields["partition_by"] = "tenant"
        if random.random() < 0.2:
            fields |= {"debounce": "30ms", "max_delay": "150ms"}
        views.append(_random_view(random, fields, views))
    return views


def edited(random, views):
    """The graph with new sources and pipelines for a view, and for up to two that read it."""
    name = random.choice([view["_id"] for view in views if _readers(view["_id"], views)] or ["view0"])
    chosen, result = {name, *_readers(name, views)[:2]}, []
    for view in views:
        kept = {field: view[field] for field in view if field not in ("unpartitioned", "mode")}
        result.append(_random_view(random, kept, result) if view["_id"] in chosen else view)
    return result


def _readers(name, views):
    return [view["_id"] for view in views if name in {view["source"], *collections_in(view["pipeline"])}]


def _random_view(random, fields, earlier):
    whole = [view["_id"] for view in earlier if "partition_by" not in view]
    names = [view["_id"] for view in earlier]
    sources = [name for name in names if name not in whole] if "partition_by" in fields else names

    def pick(views, share):
        """Often the last view, which makes long chains."""
        is_view = views and random.random() < share
        return random.choice([*views, *views[-1:] * 2] if is_view else COLLECTIONS)

    source = pick(sources, 0.7)
    others = [pick(names, 0.5 if source in names else 0.9), pick(names, 0.5)]
    view = {**fields, "source": source, "pipeline": random.choice(_PIPELINES)(random, others)}
    joined = collections_in(view["pipeline"])
    if "partition_by" in view and (shared := sorted(joined.intersection(whole))):
        view["unpartitioned"] = shared
    if joined and random.random() < 0.2:
        view["mode"] = "rerun"
    return view


def random_document(random):
    return {"tenant": random.choice(TENANTS), "key": random.randrange(_KEYS), "value": random.randrange(100)}


def random_transaction(random):
    """Writes to two or three collections, as `in_one_transaction` takes them."""

    def write():
        one, more = {"_id": random.randrange(IDS)}, {"$inc": {"value": random.randint(1, 9)}}
        replace = ReplaceOne(one, random_document(random), upsert=True)
        many = UpdateMany({"key": {"$ne": random.randrange(_KEYS)}}, more)
        return random.choice([replace, replace, replace, DeleteOne(one), UpdateOne(one, more), many])

    names = random.sample(COLLECTIONS, random.randint(2, 3))
    return [(name, write()) for name in names for _ in range(random.randint(1, 2))]
