"""`build_read_preference` as people write it, and on a replica set with no other member."""

import pytest
from pydantic import ValidationError

from materializer import Settings, ViewError, Views
from tests.support.harness import eventually

TAGGED = {"mode": "secondary", "tags": [{"nodeType": "ANALYTICS"}]}


@pytest.mark.parametrize(
    ("text", "document"),
    [
        ("primary", {"mode": "primary"}),
        (" secondaryPreferred ", {"mode": "secondaryPreferred"}),
        ("secondary&readPreferenceTags=nodeType:ANALYTICS", TAGGED),
        ("?readPreference=secondary&readPreferenceTags=nodeType:ANALYTICS", TAGGED),
        ("readPreferenceTags=nodeType:ANALYTICS&readpreference=secondary", TAGGED),
        (
            "nearest&readPreferenceTags=a:1,b:2&readPreferenceTags=&maxStalenessSeconds=90",
            {"mode": "nearest", "tags": [{"a": "1", "b": "2"}, {}], "maxStalenessSeconds": 90},
        ),
    ],
)
def test_it_is_written_as_in_a_uri(text, document):
    assert Settings(build_read_preference=text).build_reads.document == document


@pytest.mark.parametrize(
    "text",
    [
        *("analytics", "secondary&w=1", "secondary&readPreferenceTags=nodeType", "secondary&", "="),
        *("primary&readPreferenceTags=a:1", "readPreferenceTags=a:1", "secondary&maxStalenessSeconds=5"),
        "mongodb://user:hunter2@host/?readPreference=secondary",
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValidationError, match=r"as in a URI|at least 90") as refused:
        Settings(build_read_preference=text)
    assert "hunter2" not in str(refused.value)


@pytest.mark.soak
async def test_with_no_such_member_the_build_waits_and_says_so(harness, db):
    async def is_waiting():
        status = await harness.views.status("view")
        return (status.state, status.error_code) == ("building", "waiting_for_member")

    await db.orders.insert_one({})
    await harness.start(build_read_preference="secondary")
    copy = await harness.declare([])
    await eventually(is_waiting)
    assert not await copy.storage.find()
    await harness.stop()
    await harness.start(build_read_preference="secondaryPreferred")
    await harness.check(copy)
    with pytest.raises(ViewError, match="no member that fits"):
        await Views(db, build_read_preference="secondary").verify("view", timeout=0)
