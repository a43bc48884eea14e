"""Every way to read a storage copes with every value, and decodes it by the reader's own options."""

import asyncio
import json
import subprocess
import sys
from contextlib import aclosing

import pytest
from bson import DBRef
from bson.errors import InvalidBSON

from materializer.records import TARGETS
from storage import DocumentStorage
from storage.server.driver import CODEC
from storage.values import raw
from storage.values.keys import clash_key
from tests.support.values import EVERY, NOT_UTF8, document
from tests.web.site import events, listening


@pytest.fixture
async def odd(harness, db):
    """The rows of a paused view that has each value in a flat row, and in one that cannot be flat."""
    rows = {name: document(_id=value, v=value) for name, value in EVERY.items()}
    rows |= {f"${name}": document(**{"$v": value}) for name, value in EVERY.items()}
    await DocumentStorage(db, "view").set_many({key: raw.sendable(row) for key, row in rows.items()})
    await harness.declare([], paused=True)
    return rows


async def test_a_reader_decodes_by_its_own_codec_options(db, odd):
    for key in ("not UTF-8", "$not UTF-8"):
        with pytest.raises(InvalidBSON):
            await DocumentStorage(db, "view").get(key)
    codec = CODEC.with_options(unicode_decode_error_handler="surrogateescape")
    storage = DocumentStorage(db, "view", codec_options=codec)
    async with aclosing(storage.follow()) as pages:
        followed = await anext(pages)
    assert len(await storage.find()) == len(odd)
    for page in (await storage.changes(), followed):
        values = {row.key: row.value for row in page.changed}
        assert values.keys() == odd.keys()
        decoded = [type(values[name]["v"]) for name in ("undefined", "symbol", "pointer")]
        assert decoded == [type(None), str, DBRef]
        assert values["not UTF-8"]["v"] == values["$not UTF-8"]["$v"] == "a\udcff"


async def test_http_and_the_command_line_show_bytes_that_are_no_text_as_escapes(harness, uri, db, odd):
    arguments = [sys.executable, "-m", "materializer", "changes", "view", "--uri", uri, "--database", db.name]
    printed = await asyncio.to_thread(subprocess.check_output, arguments)
    daemon = await harness.start(queues=["other"])
    record = {"owner": "view", "form": "versioned", "target": "view", "partition": None}
    await db[TARGETS].insert_one(record)
    async with listening(daemon, db) as http, events(http) as stream:
        sent = await anext(line async for line in stream.lines if line.startswith("data: "))
        page = (await http.get("/views/view/changes")).text
    for text in (printed, page, sent.removeprefix("data: ")):
        values = {row["key"]: row["value"] for row in json.loads(text)["changed"]}
        assert values.keys() == odd.keys()
        assert values["not UTF-8"]["v"] == values["$not UTF-8"]["$v"] == "a\\xff"


async def test_an_identity_finds_its_row_under_a_clash_key_first(db):
    storage, clashing = DocumentStorage(db, "things"), clash_key("5", raw.wrap(raw.tagged(5)))
    await storage.set_many({"5": {"of": "text"}, clashing: {"of": "number"}, "6": {"of": "six"}})
    assert await storage.get_many([5.0, "5", 6, 7]) == {
        clashing: {"of": "number"},
        "5": {"of": "text"},
        "6": {"of": "six"},
    }


async def test_a_watcher_is_told_of_a_row_whose_id_is_no_text(db):
    storage = DocumentStorage(db, "things")
    await storage.set("first", {})
    async with storage.watch(own_writes="publish", raw_writes="ignore") as hints:
        key = raw.sendable(document(a=NOT_UTF8))
        await DocumentStorage(db, "things", row_key=lambda _: "odd").set(key, {})
        assert (await anext(hints)).changed == ["odd"]
