import asyncio
import random
import sys
from contextlib import aclosing
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from materializer import MaterializerError
from materializer.tasks import cancel
from materializer.web.feeds.messages import logs_of
from materializer.web.webhooks import Endpoint
from storage import DocumentStorage, Wakeup
from storage.consuming.deliveries import deliveries
from storage.consuming.hold import Hold
from storage.log import Log
from storage.reading.size import PageSize
from tests.delivery.receiver import SECRET, Receiver
from tests.support.clock import ManualClock
from tests.support.harness import eventually
from tests.web.site import TOTALS


async def until(holds):
    async def attempt():
        return holds()

    return await eventually(attempt)


@pytest.mark.usefixtures("patient_releases")
async def test_each_answer_gets_its_pause_and_no_page_is_passed_over(db):
    storage, log, clock = DocumentStorage(db, "things"), Log(db, "things"), ManualClock()
    await storage.set("a", {"n": 1})
    hold = Hold(log, "push", 10, 0)
    in_ten_minutes = format_datetime(datetime.now(UTC) + timedelta(minutes=10), usegmt=True)
    async with Receiver() as receiver:
        answers = {
            "500 Oops\r\nRetry-After: soon": (0.1, 0.25),
            "307 Moved\r\nLocation: /elsewhere": (0.1, 0.5),
            "302 Found\r\nLocation: mailto:ada": (0.1, 1),
            "429 Slow down\r\nRetry-After: 120": (120, 120),
            f"503 Later\r\nRetry-After: {in_ten_minutes}": (400, 600),
            f"429 Never\r\nRetry-After: {'9' * 5000}": (3600, 3600),
        }
        receiver.script.extend(answers)
        delivered = deliveries(hold, logs_of(db), PageSize(10), Wakeup(log))
        pushing = asyncio.create_task(
            Endpoint(receiver.url, SECRET, 30, clock).serve("view", hold, delivered)
        )
        for least, most in answers.values():
            await until(lambda: clock.deadlines)
            assert least <= clock.sleeps[-1] <= most
            assert (await storage.consumers())[0].version is None
            clock.advance(clock.sleeps[-1])
        await until(lambda: receiver.rows == {"a": {"n": 1}})
        lines, ids, _ = zip(*receiver.requests, strict=True)
        assert (set(lines), len(set(ids)), len(ids)) == ({"POST /hook?token=t0ps3cret HTTP/1.1"}, 1, 7)

        receiver.rows.clear()
        await storage.rewind_consumer("push")
        await until(lambda: receiver.rows)

        receiver.script.append("410 Gone")
        await storage.set("b", {})
        with pytest.raises(MaterializerError, match="410 Gone"):
            await pushing
    assert [(each.behind, each.holder) for each in await storage.consumers()] == [(1, None)]


@pytest.mark.soak
async def test_the_copy_ends_equal_through_kills_of_either_side_and_bad_answers(harness, db, uri, spawn):
    chance, receiver, logs = random.Random(0), Receiver(), ""

    async def write():
        await db.orders.insert_many([{"customer": f"c{chance.randrange(40)}", "amount": 1} for _ in range(8)])
        await db.orders.delete_many({"customer": f"c{chance.randrange(40)}"})

    def start():
        options = [
            "--uri",
            uri,
            "--database",
            db.name,
            "--limit",
            3,
            "--timeout",
            "500ms",
            "--lease",
            "500ms",
        ]
        env = {"MATERIALIZER_PUSH_SECRET": SECRET, "NO_PROXY": "127.0.0.1"}
        return spawn("push", "view", receiver.url, *options, env=env)

    async def has_caught_up():
        consumers = (await harness.views.status("view")).consumers
        return consumers and not consumers[0].behind

    await write()
    await harness.start()
    copy = await harness.declare(TOTALS)
    for _ in range(10):
        async with receiver:
            receiver.script.extend(["200 OK", "500 Oops", "429 Busy", "200 OK", "crash", "200 OK", "slow"])
            push = start()
            while receiver.script:
                left = len(receiver.script)
                await write()
                await until(lambda left=left: len(receiver.script) < left)
            push.kill()  # the receiver has applied a page, and push does not know it
            logs += push.communicate()[1]

    push = start()
    await write()
    assert "pushing" in await asyncio.to_thread(push.stderr.readline)
    while "ConnectError" not in (line := await asyncio.to_thread(push.stderr.readline)):
        assert line
    async with receiver:
        receiver.script.append("slow")
        await harness.check(copy)
        await eventually(has_caught_up)
    assert receiver.rows == copy.rows != {}
    push.terminate()
    logs += push.communicate()[1]
    assert push.returncode == 0
    assert "no answer in 0.5 s" in logs and "t0ps3cret" not in logs and SECRET[6:] not in logs


@pytest.mark.usefixtures("patient_releases")
async def test_the_commands_list_rewind_and_remove_a_consumer(harness, db, cli):
    await db.orders.insert_one({"customer": "ada", "amount": 1})
    await harness.start()
    [page] = await harness.check(copy := await harness.declare(TOTALS))
    async with aclosing(copy.storage.consume("index")) as pages:
        await anext(pages)
    [listed] = (await cli("consumers", "--json")).json
    assert (listed["view"], listed["name"], listed["behind"], listed["holder"]) == ("view", "index", 1, None)
    await cli("consumers", "view", "--rewind", "index", "--to", page.version)
    assert (await cli("status")).lines[-1] == "index view 0.0 s 0 not running"
    assert "It has 'index'" in (await cli("consumers", "view", "--remove", "other")).err
    assert "no consumers" in (await cli("consumers", "view", "--remove", "index")).out


def test_mistakes_are_named_before_anything_is_sent(command, monkeypatch):
    def refusal(url="http://127.0.0.1/", *options):
        result = command("push", "view", url, *options)
        assert result.status == 2 and "s3cret" not in result.err
        return result.err

    assert "is not set" in refusal()
    assert "at most 1d" in refusal("http://127.0.0.1/", "--lease", "2d")
    monkeypatch.setenv("MATERIALIZER_PUSH_SECRET", "s3cret!")
    assert "base64" in refusal()
    for url in ("ftp://me:s3cret@127.0.0.1/", "127.0.0.1:9000", "http://127.0.0.1:99999", "http:///hook"):
        assert "not an http or https URL" in refusal(url)
    monkeypatch.setenv("MATERIALIZER_PUSH_SECRET", SECRET)
    for header in ("s3cret", "Key s3cret", "A b: s3cret", "Key: s3cret\r\nOther: 1", "Key: s3cret é"):
        assert "not a name, a colon" in refusal("http://127.0.0.1/", "--header", header)
    assert "itself" in refusal("http://127.0.0.1/", "--header", "Webhook-Signature: s3cret")
    assert "either" in refusal("http://127.0.0.1/", "--partition", "a", "--all-partitions")
    monkeypatch.delitem(sys.modules, "materializer.web.webhooks")
    monkeypatch.setitem(sys.modules, "standardwebhooks", None)
    assert "`push` extra" in refusal()
    assert "name the view" in command("consumers", "--remove", "index").err


@pytest.mark.usefixtures("patient_releases")
@pytest.mark.parametrize("receiver_takes", [60_000, 250_000])
@pytest.mark.first_case
async def test_the_limit_is_on_the_body_and_a_413_makes_it_smaller(db, receiver_takes):
    # A pruned tombstone puts the floor above the first rows, from where a shortened page must still go on.
    storage, log = DocumentStorage(db, "things", max_tombstones=0), Log(db, "things")
    rows = {f"k{number}": {"text": "я" * 500} for number in range(200)}
    await storage.set_many({**rows, "gone": {}})
    await storage.delete("gone")
    hold = Hold(log, "push", 10, 1000)
    async with Receiver() as receiver:
        receiver.most_bytes = receiver_takes
        endpoint = Endpoint(
            receiver.url, SECRET, 30, ManualClock(), max_bytes=250_000, headers=["X-Key: a b"]
        )
        delivered = deliveries(hold, logs_of(db), PageSize(1000, 250_000), Wakeup(log))
        pushing = asyncio.create_task(endpoint.serve("view", hold, delivered))
        await until(lambda: receiver.rows == rows)
        await storage.delete_many(list(rows)[::2])
        await storage.set_many(rows := {key: {"text": "ю" * 500} for key in list(rows)[1::2]})
        await until(lambda: receiver.rows == rows)
        await cancel([pushing])
    refused = [size for size in receiver.sizes if size > receiver_takes]
    assert 200_000 < max(receiver.sizes) <= 250_000 and receiver.headers["X-Key"] == "a b"
    assert len(set(refused)) == len(refused) == (2 if receiver_takes == 60_000 else 0)
    taken = (
        each for each, size in zip(receiver.requests, receiver.sizes, strict=True) if size <= receiver_takes
    )
    assert sum(message["data"]["reset"] for _, _, message in taken) == 1
