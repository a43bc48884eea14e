import asyncio
import json
import re
import subprocess
import tarfile
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager
from datetime import datetime
from pathlib import Path

import pytest
from bson import Decimal128, Int64

from tests.docs.test_manual import BLOCK
from tests.javascript.toolchain import environment
from tests.support.clock import ManualClock
from tests.support.harness import PATIENCE, eventually
from tests.web.site import TOTALS, listening
from tests.web.tenants import SECRET, token

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CLIENT = ROOT / "materializer/web/javascript/client.js"


@asynccontextmanager
async def node(*arguments, **options):
    process = await asyncio.create_subprocess_exec(
        "node", *map(str, arguments), stdin=PIPE, stdout=PIPE, env=environment(), **options
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def test_a_copy_in_node_stays_whole_through_tokens_pauses_and_resets(harness, db):
    values = {
        "long": Int64(2**62 + 1),
        "price": Decimal128("1.10"),
        "old": datetime(1965, 3, 4),
        "new": datetime(2026, 1, 2, 3, 4, 5, 6000),
        "far": float("inf"),
    }
    await db.orders.insert_many([{"_id": "a", **values}, *({"_id": key} for key in "bcde")])
    daemon, clock = await harness.start(), ManualClock()
    await harness.check(await harness.declare([], readers="any"))

    def give(token):
        follower.stdin.write(f"{token}\n".encode())

    async def until(holds):
        async with asyncio.timeout(PATIENCE):
            while True:
                line = json.loads(await follower.stdout.readline())
                assert len(line["rows"]) in (0, 5), "a snapshot has part of the view"
                if holds(line):
                    return line

    async def waits_for_expiry():
        return max(clock.deadlines, default=0) > clock.now() + 60

    async with (
        listening(daemon, db, clock, jwt_secret=SECRET) as http,
        node(HERE / "follower.mjs", http.base_url, "view") as follower,
    ):
        give(token(exp=1))
        assert not (await until(lambda seen: seen.get("error") == "unauthorized"))["live"]
        give(token())
        assert (await until(lambda seen: seen["live"]))["rows"]["a"] == {
            "_id": "a",
            "long": f"bigint {2**62 + 1}",
            "price": {"$numberDecimal": "1.10"},
            "old": "Date 1965-03-04T00:00:00.000Z",
            "new": "Date 2026-01-02T03:04:05.006Z",
            "far": "number Infinity",
        }

        await eventually(waits_for_expiry)
        clock.advance(600)
        give(token(jti="renewed"))
        await eventually(waits_for_expiry)
        await db.orders.update_one({"_id": "b"}, {"$set": {"n": 1}})
        renewed = await until(lambda seen: not seen["live"] or "n" in seen["rows"]["b"])
        assert renewed["live"] and "error" not in renewed

        await harness.views.reset("view")
        assert (await until(lambda seen: not seen["live"]))["rows"]
        await until(lambda seen: seen["live"])
        await harness.views.pause("view")
        assert not (await until(lambda seen: seen["state"] == "paused"))["live"]


async def test_a_copy_in_node_has_the_rows_of_one_tenant_at_a_time(harness, db):
    await db.orders.insert_many([{"_id": org, "org": org} for org in ("acme", "globex")])
    daemon = await harness.start()
    await harness.declare([], partition_by="org", readers={"claim": "org"})
    await harness.views.wait("view", timeout=PATIENCE)
    async with (
        listening(daemon, db, jwt_secret=SECRET) as http,
        node(HERE / "follower.mjs", http.base_url, "view") as follower,
        asyncio.timeout(PATIENCE),
    ):
        for org in ("acme", "globex"):
            follower.stdin.write(f"{token(org=org)}\n".encode())
            await db.orders.update_one({"_id": "acme"}, {"$inc": {"n": 1}})
            while not (seen := json.loads(await follower.stdout.readline()))["live"]:
                assert not seen["rows"]
            assert list(seen["rows"]) == [org]
            while org == "acme" and "n" not in seen["rows"][org]:
                seen = json.loads(await follower.stdout.readline())


def test_the_client_against_a_server_that_misbehaves():
    run = subprocess.run(["node", HERE / "client.test.mjs"], env=environment(), stdout=PIPE, text=True)
    assert run.returncode == 0, run.stdout


@pytest.mark.soak
async def test_the_packed_client_installs_and_runs_the_code_of_the_manual(harness, db, tmp_path):
    for command in (["pack", ROOT / "materializer/web/javascript"], ["install", "--offline", "./client.tgz"]):
        subprocess.run(["npm", *command], cwd=tmp_path, env=environment(), check=True)
        next(tmp_path.glob("*.tgz")).rename(tmp_path / "client.tgz")
    with tarfile.open(tmp_path / "client.tgz") as packed:
        assert sorted(Path(name).name for name in packed.getnames()) == [
            "client.js",
            "package.json",
            "types.d.ts",
        ]

    await db.orders.insert_one({"customer": "ada", "amount": 42})
    daemon = await harness.start()
    await harness.check(await harness.declare(TOTALS, name="order_totals"))
    code = re.search(r"```js\n(.*?)```", (ROOT / "docs/reference/javascript.md").read_text(), re.DOTALL)[1]
    async with listening(daemon, db) as http:
        (tmp_path / "main.mjs").write_text(code.replace("http://localhost:8080", str(http.base_url)))
        async with node("main.mjs", cwd=tmp_path) as program:
            printed = await asyncio.wait_for(program.stdout.readuntil(b"live"), PATIENCE)
            assert printed.startswith(b"stale")
            assert b"total: 42" in await program.stdout.readline()


@pytest.mark.soak
async def test_the_manuals_query_lets_a_back_end_in_node_read_its_own_write(harness, db, uri, tmp_path):
    subprocess.run(["npm", "install", "--prefix", tmp_path, "mongodb@6"], env=environment(), check=True)
    blocks = {title: text for _, title, text in BLOCK.findall((ROOT / "docs/how-to/users.md").read_text())}
    (tmp_path / "wait.mjs").write_text(blocks["wait.mjs"])
    (tmp_path / "main.mjs").write_text((HERE / "back_end.mjs").read_text())
    daemon = await harness.start()
    paid = [{"$match": {"paid": True}}, {"$group": {"_id": None, "total": {"$sum": {"$toInt": "$amount"}}}}]
    await harness.declare(paid, name="paid", partition_by="org")
    await harness.declare([], name="next", source="paid", partition_by="org", debounce=0.2)
    async with (
        listening(daemon, db) as http,
        node("main.mjs", uri, db.name, http.base_url, CLIENT, cwd=tmp_path) as program,
    ):
        seen = json.loads(await asyncio.wait_for(program.stdout.read(), 2 * PATIENCE))
    assert seen == {"queried": [1, 1, 4, 9], "followed": [19, 29], "stopped": [False, True]}
