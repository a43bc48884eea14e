"""What `into` owns by default, and the definitions that are refused."""

import pytest

from materializer import ViewError
from materializer.client.owned_fields import refusals_among
from materializer.deploy.offline import explain_offline
from materializer.records import VIEWS
from materializer.views.definition import Definition
from tests.into.blog import COUNTING, COUNTS, NAMES, counts, error_of

JOIN = {"$lookup": {"from": "users", "localField": "by.id", "foreignField": "_id", "as": "who"}}
JOB = {"$merge": {"into": "posts", "whenMatched": "merge", "whenNotMatched": "discard"}}


def view(*stages, name="v", source="comments", **into):
    return {"_id": name, "source": source, "pipeline": list(stages), "into": {"collection": "posts", **into}}


@pytest.mark.parametrize(
    ("definition", "kept"),
    [
        (view(*COUNTING, {"$set": {"a.b": 1, "c": 1}}, {"$unset": "c"}), "_id: keeps commentCount, a.b"),
        (view(*COUNTING, {"$project": {"a": {"b": "$commentCount"}}}), "_id: keeps a.b"),
        (view(*COUNTING, {"$project": {"commentCount": 1, "title": 1}}), "_id: keeps commentCount"),
        (view({"$sortByCount": "$post"}, {"$project": {"x": 0, "_id": 1}}), "_id: keeps count"),
        (view({"$replaceWith": {"slug": "$s", "n": "$n"}}, on="slug"), "slug: keeps n"),
        (view(*COUNTING, JOIN, fields=["who"]), "_id: keeps who"),
        (view({"$match": {}}, fields=["n"]), "_id: keeps n"),
        (
            view(JOIN, {"$project": {"by.name": {"$first": "$who.name"}}}, source="posts"),
            "_id: keeps by.name",
        ),
        (view({"$project": {"n": {"$rand": {}}}}, source="posts"), "_id: keeps n"),
        (view({"$project": {"a.b": {"$lt": ["$due", "$$NOW"]}}}, source="posts"), "_id: keeps a.b"),
        ({**view({"$project": {"shop": 1, "n": 1}}), "partition_by": "shop"}, "shop, _id: keeps n"),
    ],
)
def test_the_plan_says_which_fields_are_owned(definition, kept):
    assert explain_offline(definition, "_part").plan.endswith(f"\nInto posts, on {kept}")


@pytest.mark.parametrize(
    ("definition", "said"),
    [
        (view({"$set": {"n": 1}}), "does not name"),
        (view({"$project": {"_id": 1}}), "own 0 fields"),
        (view({"$project": {"_id": 0, "n": 1}}), "'_id', which no row has"),
        (view(*COUNTING, fields=["comentCount"]), "'comentCount', which no row has"),
        (view({"$project": {"_id": 0, "n": 1}}, {"$project": {"n": 1}}), "'_id', which no row has"),
        (view(*COUNTING, on="slug"), "'slug', which no row has"),
        (view(*COUNTING, fields=["_id.x"]), "cannot own '_id.x'"),
        (view({"$project": {"by": 1}}, on="by.id"), "cannot own 'by'"),
        ({**view({"$match": {}}, fields=["shop"]), "partition_by": "shop"}, "cannot own 'shop'"),
        (view({"$match": {}}, fields=["a", "a.b"]), "both 'a' and 'a.b'"),
        (view(*COUNTING, fields=["$x"]), "not a field path"),
        (view(*COUNTING, default={"title": ""}), "'title', which is not among"),
        (view(*COUNTING, defaults={}), "nearest valid one is 'default'"),
        (view(*COUNTING, name="posts"), "another name or `target`"),
        (view(*COUNTING, collection="materializer.views"), "reserved"),
        ({**view(*COUNTING), "form": "generations"}, "'versioned'"),
        ({**view(*COUNTING), "key_fields": ["commentCount"]}, "Remove `key_fields`"),
        ({**view(*COUNTING), "collation": {"locale": "en", "strength": 2}}, "matches texts exactly"),
        ({**view(*COUNTING), "partition_by": "shop", "unpartitioned": ["posts"]}, "All tenants share"),
        (view({"$project": {"n": {"$add": ["$n", 1]}}}, source="posts"), "reads that field"),
        (view({"$match": {"a.b": 1}}, {"$project": {"a": "$x"}}, source="posts"), "reads that field"),
        (view({"$project": {"a.b": {"$size": "$a"}}}, source="posts"), "reads that field"),
        (view({"$set": {"n": 1}}, source="posts", fields=["n"]), "passes whole documents on"),
        (
            view({"$lookup": {"from": "posts", "pipeline": [], "as": "p"}}, {"$project": {"n": "$p.n"}}),
            "reads that field",
        ),
        (view({"$project": {"a.b": {"$rand": {}}}}, source="posts"), "without end"),
        (view({"$set": {"n": "$$NOW"}}, {"$project": {"n": 1}}, source="posts"), "without end"),
        (view({"$sample": {"size": 1}}, {"$project": {"a.b": "$x"}}, source="posts"), "without end"),
        (view(*COUNTING, JOB, collection="others"), "`into.collection` is 'others'"),
        (view(*COUNTING, JOB, on="slug"), "`into.on` is 'slug'"),
    ],
)
def test_what_could_harm_the_documents_is_refused(definition, said):
    with pytest.raises(ViewError) as refusal:
        explain_offline(definition, "_part")
    assert said in str(refusal.value) and refusal.value.next_step


def test_explain_tells_when_the_daemon_s_writes_cost_a_read():
    roundabout = view({"$set": {"n": "$m"}}, {"$project": {"n": 1}}, source="posts")
    assert "once more" in explain_offline(roundabout, "_part").advice[0]
    assert not explain_offline(view({"$project": {"n": "$m"}}, source="posts"), "_part").advice


def test_a_merge_that_only_updates_means_into():
    job = {"_id": "counts", "source": "comments", "pipeline": [*COUNTING, JOB]}
    assert dict(Definition.parse({**job, "into": {"default": {"commentCount": 0}}})) == dict(
        Definition.parse(COUNTS)
    )
    on_itself = {"$merge": {"into": "orders", "on": "_id", "whenNotMatched": "discard"}}
    names = {**NAMES, "pipeline": [*NAMES["pipeline"], on_itself], "into": None}
    assert dict(Definition.parse(names)) == dict(Definition.parse(NAMES))


@pytest.mark.parametrize("tenants", [{"partition_by": "shop"}, {"partition": "a", "partition_field": "shop"}])
async def test_a_circle_through_the_tenant_field_is_refused(db, tenants):
    moving = view({"$project": {"shop": "$commentCount"}}, source="posts", collection="comments")
    refusals = await refusals_among(db, [{**COUNTS, **tenants}, moving], "_part")
    assert {name: each.code for name, each in refusals.items()} == {"counts": "cycle", "v": "cycle"}


@pytest.mark.soak
async def test_rivals_circles_and_unfit_collections_are_refused_beforehand_and_by_the_daemon(
    harness, db, posts
):
    await db.create_collection("capped", capped=True, size=4096)
    await harness.start()
    await harness.views.declare(COUNTS)
    await harness.views.declare(view({"$project": {"hot": "$commentCount"}}, source="posts", name="hot"))
    await counts(harness)
    assert await counts(harness, "hot", "hot") == [0, 1, 2, 3]
    before = await posts.find().to_list()
    for definition, said in [
        (view({"$project": {"commentCount.all": "$post"}}), "both own"),
        (view({"$project": {"post": "$hot"}}, source="posts", collection="comments"), "circle"),
        (view({"$project": {"post": "$commentCount"}}, source="counts", collection="comments"), "circle"),
        (view({"$project": {"n": "$post"}}, collection="counts"), "target"),
        (view(*COUNTING, collection="capped"), "capped"),
    ]:
        with pytest.raises(ViewError, match=said):
            await harness.views.declare(definition)
        await db[VIEWS].insert_one(definition)
        assert said in (await error_of(harness, "v")).cause
        await harness.views.remove("v")
    assert await counts(harness) == [0, 1, 2, 3] and await posts.find().to_list() == before
