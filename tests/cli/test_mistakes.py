"""What a user's mistake gives: one message, the right exit status, and no password."""

import re
from pathlib import Path

import pytest
import typer

from materializer.cli.app import app

COMMANDS = typer.main.get_command(app).commands
SECRET = "hunter2"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_and_option_has_help_and_is_in_the_manual(command, name):
    result = command(name, "--help")
    assert result.status == 0
    assert f"materializer {name}" in result.out
    manual = (Path(__file__).parents[2] / "docs/reference/command-line.md").read_text()
    assert re.search(f"`{name}[ `]", manual)
    for parameter in COMMANDS[name].params:
        assert parameter.help
        assert not parameter.opts[0].startswith("--") or parameter.opts[0] in manual


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("statsu", "Did you mean 'status'"),
        ("wait", "name some views or pass --all"),
        ("wait v --timeout soon", "not a duration"),
        ("run --lease soon", "--lease is wrong"),
        ("run --http 8080", "not HOST:PORT"),
        ("run --http 0.0.0.0:8080", "http_token"),
        ("refresh v --until most", "settled"),
        ("changes v --limit 0", "--limit"),
        ("reset", "--all"),
        ("reset v --all", "--all"),
        ("apply v.yaml --wait --dry-run", "nothing to wait for"),
        ("status --config missing.yaml", "cannot be read"),
        ("status --uri mongodb://127.0.0.1:{port}", "No database is named"),
        ("status --uri mongodb://127.0.0.1:{port} --database a.b", "database name is wrong"),
        ("status --uri mongodb://127.0.0.1:{port}/shop?tls=true&ssl=false", "not a usable"),
        (f"status --uri mongodb://me:{SECRET}@x@127.0.0.1:{{port}}/shop", "Percent-encode"),
        (f"status --uri postgres://me:{SECRET}@127.0.0.1:{{port}}/shop", "not a usable"),
        (f"doctor mongodb://me:{SECRET}@127.0.0.1:{{port}}/shop", "mongodb://me:***@127.0.0.1"),
    ],
)
def test_wrong_usage_exits_2_with_the_cause(command, silent_port, arguments, message):
    result = command(*arguments.format(port=silent_port).split())
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert SECRET not in result.err


def test_a_server_that_does_not_answer_is_a_failure_and_not_wrong_usage(command, silent_port, monkeypatch):
    monkeypatch.setattr("materializer.cli.connection._LONGEST_CONNECT", 0.1)
    monkeypatch.setenv("MATERIALIZER_CONNECT_TIMEOUT", "1h")
    result = command("status", "--uri", f"mongodb://me:{SECRET}@127.0.0.1:{silent_port}/shop")
    assert result.status == 1
    assert result.err.startswith("Error: Cannot use the MongoDB server")
    assert SECRET not in result.err
    assert result.err.count("\n") == 1


def test_a_wrong_password_is_named_and_not_shown(command, uri):
    result = command("status", "--uri", uri.replace("://", f"://me:{SECRET}@"), "--database", "shop")
    assert result.status == 2
    assert "user name or password" in result.err
    assert SECRET not in result.err


@pytest.mark.parametrize(
    "name",
    ["status", "explain", "wait", "refresh", "changes", "verify", "pause", "resume", "remove", "reset"],
)
async def test_an_unknown_view_exits_1(cli, name):
    result = await cli(name, "nothing")
    assert (result.status, result.out) == (1, "")
    assert "There is no view" in result.err


async def test_an_argument_that_is_not_utf_8_is_wrong_usage(cli):
    result = await cli("status", "caf\udce9")
    assert result.status == 2
    assert "not UTF-8" in result.err


@pytest.mark.soak
async def test_names_and_errors_stay_text_on_a_terminal(cli, harness, db, monkeypatch):
    name = "[/bold]:smile:\x1b]0;title\x07\x9b\n"
    await harness.start()
    await db.orders.insert_one({"amount": name})
    await harness.declare([{"$set": {"amount": {"$toInt": "$amount"}}}], name, target="rows")
    await harness.until_state(name, "errored")
    monkeypatch.setenv("FORCE_COLOR", "1")
    for arguments in (["status"], ["status", name], ["explain", name], ["wait", name], ["pause", name]):
        result = await cli(*arguments)
        shown = result.out + result.err
        assert "[/bold]:smile:\\" in shown
        assert not re.search("\x1b]|\x07|\x9b", shown)
    assert (await cli("status", name, "--json")).json["name"] == name
