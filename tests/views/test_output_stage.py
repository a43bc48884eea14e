"""A view document whose pipeline ends in $merge or $out."""

import pytest

from materializer import ViewError
from materializer.views.declared import Declared
from materializer.views.definition import Definition

GROUP = {"$group": {"_id": "$customer", "total": {"$sum": "$amount"}}}
JOIN = {"$lookup": {"from": "totals", "localField": "a", "foreignField": "b", "as": "c"}}


def view(*stages, **fields):
    return {"_id": "job", "source": "orders", "pipeline": list(stages), **fields}


def merge(**options):
    return {"$merge": {"into": "totals", **options}}


@pytest.mark.parametrize(
    ("stage", "given", "key_fields"),
    [
        ({"$out": "totals"}, {}, None),
        ({"$out": {"coll": "totals"}}, {"key_fields": ["a"]}, ["a"]),
        ({"$merge": "totals"}, {"target": "totals", "key_fields": None}, None),
        (merge(on="_id", whenMatched="replace"), {}, None),
        (merge(on="day", whenNotMatched="insert"), {}, ["day"]),
        (merge(on=["a", "b"]), {"key_fields": ["b", "a"]}, ["b", "a"]),
    ],
)
def test_the_stage_gives_the_target_and_the_key(stage, given, key_fields):
    declared = Declared.of(view(GROUP, stage, **given))
    assert declared.definition == Definition.parse(view(GROUP, target="totals", key_fields=key_fields))
    assert (declared.name, declared.target) == ("job", "totals")


@pytest.mark.parametrize(
    "fields", [{"pipeline": "[{$out: 'totals'}]"}, {"debounce": "soon"}, {"pipeline": [{"$no": 1}, merge()]}]
)
def test_the_target_is_known_from_text_and_despite_other_faults(fields):
    assert Declared.of(view(merge()) | fields).target == "totals"


@pytest.mark.parametrize(
    ("document", "said"),
    [
        (view(merge(whenMatched="keepExisting")), "keepExisting"),
        (view(merge(whenMatched="fail")), "'fail'"),
        (view(merge(whenMatched=[{"$set": {"n": 1}}])), "whenMatched pipeline"),
        (view(merge(whenMatched={})), "not valid"),
        (view(merge(whenMatched="replace", whenNotMatched="discard")), "every row"),
        (view(merge(on=[])), "key_fields"),
        (view({"$out": {"db": "bi", "coll": "totals"}}), "Set `source_database`"),
        (view({"$out": "system.views"}), "reserved"),
        (view(merge(), target="other"), "Remove `target`"),
        (view(merge(on="_id"), key_fields=["day"]), "Remove `key_fields`"),
        (view(merge(), merge()), "two stages"),
        (view(merge(), GROUP), "Stage 1 ($merge)"),
    ],
)
def test_what_does_not_replace_the_rows_is_refused(document, said):
    with pytest.raises(ViewError) as refusal:
        Definition.parse(document)
    assert said in str(refusal.value)
    assert refusal.value.next_step


@pytest.mark.parametrize("stages", [[{"$merge": "orders"}], [JOIN, {"$out": "totals"}]])
async def test_a_job_that_writes_what_it_reads_is_refused_and_claims_nothing(views, stages):
    with pytest.raises(ViewError, match="would read its own rows"):
        await views.declare(view(*stages))
    assert await views.list() == []
    assert Declared.of(view(*stages)).target == "job"


async def test_the_daemon_keeps_the_collection_that_the_stage_names(harness, db):
    await db.orders.insert_one({"customer": "ann", "amount": 3})
    await harness.start()
    await harness.views.declare(view(GROUP, {"$set": {"who": "$_id"}}, merge(on="who")))
    await db.orders.insert_one({"customer": "ann", "amount": 4})
    assert (await harness.views.wait("job", timeout=60)).target == "totals"
    assert [(row["who"], row["total"]) async for row in db.totals.find()] == [("ann", 7)]
    assert (await harness.views.verify("job")).ok


async def test_a_stored_job_that_writes_to_its_source_holds_up_no_reader_of_that_source(harness, db):
    await db.orders.insert_one({"_id": 1, "customer": "ann", "amount": 3})
    await db["materializer.views"].insert_one(view({"$set": {"n": 1}}, {"$merge": "orders"}))
    await harness.start()
    with pytest.raises(ViewError, match="would read its own rows"):
        await harness.views.wait("job", timeout=60)
    assert (await harness.views.status("job")).state == "cycle"
    await harness.check(await harness.declare([GROUP]))
    assert await db.orders.find().to_list() == [{"_id": 1, "customer": "ann", "amount": 3}]
