"""An application's URI works as it is, and none of its options changes what a command says."""

import asyncio

import pytest
from structlog.testing import capture_logs

from tests.daemon.bad_input.test_servers import SECRET, refusal
from tests.faults.observe import assert_undisturbed, is_read, serving

POOLS_AND_LIMITS = "minPoolSize=50&maxPoolSize=0&maxIdleTimeMS=0&waitQueueTimeoutMS=0&socketTimeoutMS=0"
OF_OTHER_DRIVERS = "useUnifiedTopology=true&maxLifeTimeMS=60000&sslInvalidHostNameAllowed=false"
UNUSABLE = "compressors=zstd,snappy,lz4&uuidRepresentation=STANDARD&heartbeatFrequencyMS=1&retryReads=1"
CONCERNS = "readConcernLevel=available&readPreference=nearest&maxStalenessSeconds=90&w=7&journal=false"


@pytest.mark.parametrize(
    ("options", "ignored"),
    [
        (POOLS_AND_LIMITS, []),
        (OF_OTHER_DRIVERS, ["useUnifiedTopology", "maxLifeTimeMS", "sslInvalidHostNameAllowed"]),
        (UNUSABLE, ["compressors", "heartbeatFrequencyMS", "retryReads"]),
        ("appName=ann@shop&appName=a%26b&", []),
    ],
)
async def test_the_options_of_applications_hinder_nothing(cli, harness, db, uri, orders, options, ignored):
    harness.uri = f"{uri}&{options}"
    with capture_logs() as log:
        daemon, _ = await serving(harness)
    assert [line["option"] for line in log if line["event"] == "uri_option_ignored"] == ignored
    assert_undisturbed(daemon)
    findings = (await cli("doctor", "--json", "--uri", harness.uri)).json
    assert {each["result"] for each in findings if each["check"] != "uri"} == {"ok", "role"}
    assert all(option in str(findings) for option in ignored)
    assert (await cli("status", "--json", "--uri", harness.uri)).json


@pytest.mark.parametrize("option", ["socketTimeoutMS", "timeoutMS"])
@pytest.mark.first_case
async def test_an_applications_time_limit_ends_no_read(cli, harness, proxy, orders, option):
    async def be_slow(call):
        if is_read(call):
            await asyncio.sleep(0.3)

    harness.uri += f"&{option}=200"
    with proxy.rule(be_slow):
        await serving(harness)
        assert (await cli("verify", "view", "--uri", harness.uri)).status == 0


async def test_no_option_reaches_a_command(cli, harness, proxy, orders):
    calls = []

    async def note(call):
        calls.append(call)

    harness.uri += f"&{CONCERNS}&wTimeoutMS=77777&timeoutMS=88888"
    with proxy.rule(note):
        await serving(harness)
        for words in (["doctor"], ["status"], ["verify", "view"]):
            assert (await cli(*words, "--uri", harness.uri)).status == 0
    for command in (call.command for call in calls):
        assert command.get("readConcern", {}).get("level") != "available", command
        assert command.get("$readPreference", {}).get("mode") != "nearest", command
        assert {"w": 7, "j": False, "wtimeout": 77777}.items().isdisjoint(
            command.get("writeConcern", {}).items()
        )
        assert not 80_000 < command.get("maxTimeMS", 0) <= 88_888, command


@pytest.mark.parametrize(
    "option",
    ["tls=yes", "tlsCAFile=missing.pem", "authMechanism=scram", f"authMechanismProperties={SECRET}", "tls"],
)
def test_an_unusable_option_of_security_is_refused_by_its_name(server, command, option):
    uri = f"mongodb://ann:{SECRET}@{server.nodes[0].address}/shop?{option}"
    message = asyncio.run(refusal(uri))
    assert f"option {option.partition('=')[0]} " in message
    assert command("status", "--uri", uri).err == f"Error: {message}\n"


@pytest.mark.parametrize("password", [f"{SECRET}/x", f"1?{SECRET}=x", f"1?x={SECRET}", f"1?a=b&{SECRET}"])
def test_the_advice_on_an_unescaped_password_is_printed_whole(server, command, password):
    uri = f"mongodb://127.0.0.1:{password}@{server.nodes[0].address}/shop".replace(
        ":1?", f":{server.nodes[0].port}?"
    )
    message = asyncio.run(refusal(uri))
    assert "ercent-encode" in message
    assert command("status", "--uri", uri).err == f"Error: {message}\n"


@pytest.mark.parametrize("separator", "&;")
def test_the_rest_of_an_unescaped_secret_is_not_named_as_an_option(server, command, separator):
    uri = f"mongodb://{server.nodes[0].address}/shop?tlsCertificateKeyFilePassword=a{separator}{SECRET}"
    result = command("doctor", "--uri", f"{uri}{separator}serverSelectionTimeoutMS=1")
    assert "ercent-encode" in result.out + result.err and SECRET not in result.out + result.err
