"""The manual's code runs as printed.

A block with a `title` is saved under that name, an `sh` block is run, and a block titled `output` is what
the last command must have printed. `console` blocks, which install or start things, are tested elsewhere.
"""

import asyncio
import os
import re
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from materializer.deploy.offline import explain_offline
from materializer.literals import parse_yaml

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
PACKAGES = ("materializer", "storage", "pytest_materializer", "examples", "tests")
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
ORDERS = [
    {"customer": "ada", "status": "paid", "amount": 30},
    {"customer": "ada", "status": "paid", "amount": 12},
    {"customer": "bo", "status": "open", "amount": 20},
]


@pytest.mark.parametrize(
    ("page", "orders", "commands"),
    [
        ("README.md", ORDERS, 2),
        ("docs/tutorial.md", [], 4),
        ("docs/how-to/from-merge.md", ORDERS, 2),
        ("docs/how-to/costs.md", ORDERS, 1),
        ("docs/how-to/expiring-data.md", [], 3),
        pytest.param("docs/how-to/deploy.md", ORDERS, 4, marks=pytest.mark.soak),
    ],
)
@pytest.mark.first_case
async def test_the_code_prints_what_the_page_says(harness, db, uri, tmp_path, page, orders, commands):
    for order in orders:
        await db.orders.insert_one(dict(order))
    await harness.start()
    environment = os.environ | {
        "MATERIALIZER_URI": urlsplit(uri)._replace(path=f"/{db.name}").geturl(),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    printed = []
    for language, title, text in BLOCK.findall((ROOT / page).read_text()):
        if title == "output":
            assert re.sub(" +\n", "\n", printed[-1]) == text
        elif title:
            (tmp_path / title).parent.mkdir(exist_ok=True)
            (tmp_path / title).write_text(text)
        elif language == "sh":
            shell = await asyncio.create_subprocess_exec(
                "sh", "-ec", text, cwd=tmp_path, env=environment, stdout=asyncio.subprocess.PIPE
            )
            printed.append((await shell.communicate())[0].decode())
            assert shell.returncode == 0, text
        else:
            assert language == "console" or parse_yaml(text, page), f"nothing runs this block:\n{text}"
    assert len(printed) == commands


def test_the_worked_example_shows_the_real_plan():
    blocks = {
        title: text for _, title, text in BLOCK.findall((ROOT / "docs/explanation/concepts.md").read_text())
    }
    view = parse_yaml(blocks["best.yaml"], "best.yaml")
    assert explain_offline(view, "_part").plan.strip() == blocks["plan"].strip()


def anchors(page):
    """The names by which GitHub links to the page's headings."""
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^):]+)\)", page.read_text())]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not leads_somewhere(page, link)] == []


def test_every_page_that_the_code_names_exists():
    code = [path for kind in ("py", "html") for top in PACKAGES for path in (ROOT / top).rglob(f"*.{kind}")]
    named = {name for path in code for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    pages = [page.relative_to(index.parent) for page in index.parent.rglob("*.md") if page != index]
    assert [page for page in pages if f"({page})" not in index.read_text()] == []
