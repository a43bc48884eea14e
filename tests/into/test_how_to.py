"""The how-to's commands print what it says, and its Mongoose models work."""

import asyncio
import shutil
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from bson import ObjectId

from tests.docs.test_manual import BLOCK, ROOT
from tests.javascript.toolchain import environment


@pytest.mark.soak
async def test_the_page_runs_as_printed(harness, db, uri, tmp_path):
    """It installs Mongoose with npm."""
    author, first = ObjectId(), ObjectId()
    await db.users.insert_one({"_id": author, "name": "Ada"})
    await db.posts.insert_many([{"_id": first, "author": author, "commentCount": 5}, {"author": author}])
    await db.comments.insert_one({"post": first})
    await harness.start()
    variables = await asyncio.to_thread(environment)
    variables["MATERIALIZER_URI"] = urlsplit(uri)._replace(path=f"/{db.name}").geturl()
    variables["PATH"] += f":{Path(sys.executable).parent}"

    async def run(script):
        shell = await asyncio.create_subprocess_exec(
            "sh", "-ec", script, cwd=tmp_path, env=variables, stdout=asyncio.subprocess.PIPE
        )
        printed = (await shell.communicate())[0].decode()
        assert shell.returncode == 0, script
        return printed

    outputs = []
    for _, title, text in BLOCK.findall((ROOT / "docs/how-to/into.md").read_text()):
        if title == "output":
            assert outputs[-1] == text
        elif title:
            (tmp_path / title).write_text(text)
        else:
            outputs.append(await run(text))
    assert [(each["commentCount"], each["authorName"]) async for each in db.posts.find()] == [
        (1, "Ada"),
        (0, "Ada"),
    ]

    shutil.copy(Path(__file__).with_name("mongoose.mjs"), tmp_path)
    await run("npm install --prefix . --no-audit --no-fund --ignore-scripts mongoose@9 && node mongoose.mjs")
