"""The pytest plugin, in pytest runs of its own."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from pymongo import MongoClient

from tests.docs.test_manual import BLOCK

ROOT = Path(__file__).parents[2]
PLUGIN = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"]

OWN_SERVER = """
import pytest

@pytest.fixture(scope="session")
def materializer_uri():
    return {uri!r}
"""

MORE = """
import threading
import pytest
from materializer import ConfigError, ViewError

@pytest.fixture
def anyio_backend():
    return "asyncio"

@pytest.fixture
def materializer_settings():
    return {"partition_field": "shop"}

@pytest.mark.anyio
async def test_anyio(materializer_async_db, materializer_async_views, materializer_apply, tmp_path):
    await materializer_async_db.a.insert_many([{"shop": 1}, {"shop": 2}])
    await materializer_async_views.declare({"_id": "v", "source": "a", "pipeline": [], "partition": 1})
    assert (await materializer_async_views.wait("v", timeout=30)).rows == 1

    for name in ("a.yaml", "b.yaml"):
        (tmp_path / name).write_text("{_id: w, source: a, pipeline: []}")
    with pytest.raises(ViewError, match="b.yaml:1: The view is already defined at"):
        materializer_apply(tmp_path)
    (tmp_path / "a.yaml").write_text("{_id: w}")
    with pytest.raises(ViewError, match="a.yaml:1"):
        materializer_apply(tmp_path)

class TestADaemonThatCannotStart:
    @pytest.fixture
    def materializer_uri(self):
        return "mysql://127.0.0.1"

    @pytest.fixture
    def materializer_db(self):
        return type("Database", (), {"name": "any"})

    def test_it_says_why(self, request):
        with pytest.raises(ConfigError, match="URI"):
            request.getfixturevalue("materializer_daemon")

def test_no_daemon_is_left():
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("materializer")]
"""

UNUSED = """
import sys

def test_nothing_is_imported(request):
    assert request.getfixturevalue("materializer_settings") == {}
    assert not {"materializer", "storage", "pymongo", "pydantic"} & sys.modules.keys()
"""


def run_pytest(directory, *plugins, **environment):
    """Plugins are named, so that this holds in a checkout that was installed before the plugin changed."""
    options = [f"-p{name}" for name in (*plugins, *PLUGIN.values())]
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "pytest", "-q", *options]
    done = subprocess.run(
        command, cwd=directory, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def save_the_how_to(directory):
    for _, title, text in BLOCK.findall((ROOT / "docs/how-to/test.md").read_text()):
        if title:
            (directory / title).parent.mkdir(exist_ok=True)
            (directory / title).write_text(text)


@pytest.mark.soak
def test_the_how_to_passes(tmp_path, uri):
    """The installation test runs it on the plugin's own server."""
    (tmp_path / "conftest.py").write_text(OWN_SERVER.format(uri=uri))
    save_the_how_to(tmp_path)
    assert "3 passed" in run_pytest(tmp_path, "pytest_asyncio.plugin", MATERIALIZER_QUEUES="production")


@pytest.mark.soak
def test_overrides_anyio_and_failures_leave_nothing_behind(tmp_path, uri):
    (tmp_path / "conftest.py").write_text(OWN_SERVER.format(uri=uri))
    (tmp_path / "test_more.py").write_text(MORE)
    assert "3 passed" in run_pytest(tmp_path, "pytest_asyncio.plugin", "anyio.pytest_plugin")
    with MongoClient(uri) as client:
        assert not [name for name in client.list_database_names() if name.startswith("materializer_test_")]


def test_a_run_that_does_not_use_it_imports_nothing(tmp_path):
    (tmp_path / "test_unused.py").write_text(UNUSED)
    assert "1 passed" in run_pytest(tmp_path)
