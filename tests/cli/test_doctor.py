import pytest
from pymongo import MongoClient

from materializer.local import ReplicaSet, Standalone


def results_of(result):
    return {finding["check"]: finding["result"] for finding in result.json if finding["result"] != "role"}


async def test_a_sound_server_with_a_daemon_passes_every_check(cli, harness):
    assert results_of(await cli("doctor", "--json"))["daemons"] == "warning"
    await harness.start()
    result = await cli("doctor", "--json")
    checks = ("server", "topology", "privileges", "reads", "snapshot window", "oplog", "daemons")
    assert (result.status, results_of(result)) == (0, dict.fromkeys(checks, "ok"))


def test_a_standalone_server_fails_with_the_remedy(command):
    with Standalone() as server:
        examined, refused = (
            command(name, "--uri", server.uri, "--database", "shop") for name in ("doctor", "status")
        )
    assert (examined.status, "rs.initiate()" in examined.out) == (1, True)
    assert (refused.status, "rs.initiate()" in refused.err) == (2, True)


@pytest.fixture(scope="module")
def cramped():
    """A server with access control, a short snapshot window and a small, full oplog."""
    window = {"minSnapshotHistoryWindowInSeconds": 60}
    with ReplicaSet(auth=True, parameters=window, options=["--oplogSize=1"]) as server:
        with MongoClient(server.uri) as client:
            for role in ("read", "readWrite"):
                client.shop.command("createUser", role, pwd="hunter2", roles=[role])
            client.shop.filler.insert_many({"text": "x" * 100_000} for _ in range(15))
        yield server


def test_a_short_window_and_a_short_oplog_are_warnings_with_remedies(command, cramped):
    result = command("doctor", "--uri", cramped.uri, "--database", "shop")
    assert result.status == 0
    assert "setParameter: 1, minSnapshotHistoryWindowInSeconds: 300" in result.out
    assert "replSetResizeOplog" in result.out


def test_the_daemons_role_is_enough_though_it_cannot_see_everything(command, cramped):
    result = command(
        "doctor", "--json", "--uri", f"mongodb://readWrite:hunter2@{cramped.nodes[0].address}/shop"
    )
    found = results_of(result)
    assert (result.status, found["privileges"], found["reads"]) == (0, "ok", "ok")
    assert (found["snapshot window"], found["oplog"]) == ("unknown", "unknown")


@pytest.mark.parametrize(
    ("login", "remedy"),
    [
        ("read:hunter2@", 'grantRolesToUser("read", [{"role": "readWrite", "db": "shop"}])'),
        ("", "Put a user and a password in the URI"),
    ],
)
def test_missing_privileges_fail_with_the_remedy(command, cramped, login, remedy):
    result = command("doctor", "--uri", f"mongodb://{login}{cramped.nodes[0].address}/shop")
    assert result.status == 1
    assert remedy in result.out
    assert "hunter2" not in result.out + result.err


async def test_settings_that_a_daemon_refuses_do_not_pass(cli, monkeypatch):
    monkeypatch.setenv("MATERIALIZER_HTTP", "127.0.0.1:0")
    monkeypatch.setenv("MATERIALIZER_JWT_JWKS_URL", "http://127.0.0.1/keys")
    doctor, run = await cli("doctor"), await cli("run")
    assert doctor == run and doctor.status == 2 and "jwt_issuer" in doctor.err
