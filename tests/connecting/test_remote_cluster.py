"""A cluster as a provider hands it out: SRV records, three members, TLS, and a plain readWrite user."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import trustme
from pymongo import AsyncMongoClient

from materializer.local import ReplicaSet
from tests.connecting.names import CLUSTER, answer_for_cluster, child_environment
from tests.docs.test_manual import BLOCK, ORDERS, ROOT
from tests.web.site import client_of

PASSWORD = "hunter2"
TXT = "authSource=admin&replicaSet=rs0"


@dataclass
class Cluster:
    ports: list
    authority: Path

    def uri(self, login=f"app:{PASSWORD}@", host=CLUSTER, options=None):
        options = f"tlsCAFile={self.authority}" if options is None else options
        return f"mongodb+srv://{login}{host}/shop?retryWrites=true&w=majority&appName=Cluster0&{options}"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("certificates"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "authority.pem")
    certificate = authority.issue_cert("*.cluster.test", "127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "member.pem")
    options = [
        "--tlsMode=preferTLS",  # until the set is formed
        f"--tlsCertificateKeyFile={folder / 'member.pem'}",
        f"--tlsCAFile={folder / 'authority.pem'}",
        "--tlsAllowConnectionsWithoutCertificates",
    ]
    with ReplicaSet(3, auth=True, options=options) as members:
        root = {"username": "root", "password": members.uri.partition("@")[0].rpartition(":")[2]}
        with members.primary().connect(**root) as client:
            roles = [{"role": "readWrite", "db": "shop"}]
            client.admin.command("createUser", "app", pwd=PASSWORD, roles=roles, writeConcern={"w": 3})
        for node in members.nodes:
            with node.connect(**root) as client:
                client.admin.command("setParameter", tlsMode="requireTLS")
        yield Cluster([node.port for node in members.nodes], folder / "authority.pem")


@pytest.fixture
def cluster(servers, monkeypatch):
    answer_for_cluster(servers.ports, TXT, monkeypatch.setattr)
    return servers


@pytest.mark.soak
async def test_the_readmes_example_runs_through_an_srv_uri(cluster, spawn, tmp_path):
    async with AsyncMongoClient(cluster.uri()) as client:
        await client.shop.orders.insert_many(map(dict, ORDERS))
    environment = child_environment(tmp_path / "site", cluster.ports, TXT) | {
        "MATERIALIZER_URI": cluster.uri(),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    daemon = spawn("run", "--http", "127.0.0.1:0", env=environment)
    log = []
    while not log or "listening" not in log[-1]:
        log.append(await asyncio.to_thread(daemon.stderr.readline))
        assert log[-1], "".join(log)

    def shell(text):
        options = {"cwd": tmp_path, "env": os.environ | environment, "stdout": subprocess.PIPE, "text": True}
        return subprocess.run(["sh", "-ec", text], check=True, **options).stdout

    printed, promised = [], []
    for language, title, text in BLOCK.findall((ROOT / "README.md").read_text()):
        if title == "output":
            promised.append(text)
        elif title:
            (tmp_path / title).write_text(text)
        elif language == "sh":
            printed.append(shell(text))
    assert promised == printed[-1:] == ["{'ada': {'_id': 'ada', 'total': 42}}\n"]

    async with client_of(json.loads(log[-1])["url"]) as http:
        page = (await http.get("/views/order_totals/changes")).json()
        assert [row["value"] for row in page["changed"]] == [{"_id": "ada", "total": 42}] and page["as_of"]
    findings = {each["check"]: each for each in json.loads(shell("materializer doctor --json"))}
    assert findings["daemons"]["result"] == "ok" and "3 data-bearing" in findings["topology"]["detail"]
    daemon.send_signal(signal.SIGTERM)
    log.append(daemon.communicate()[1])
    assert daemon.returncode == 0 and PASSWORD not in "".join(log)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"host": "misspelt.cluster.test"}, "misspelt.cluster.test"),
        ({"login": f"app:{PASSWORD}x@"}, "user name or password"),
        ({"login": ""}, "login"),
        ({"options": "tls=true"}, "tlsCAFile"),
        ({"options": "tlsCAFile=missing.pem"}, "tlsCAFile"),
        ({"options": "tls=false"}, "Cannot use the MongoDB server"),
    ],
)
@pytest.mark.first_case
def test_doctor_and_run_refuse_a_mistake_in_the_same_words(cluster, spawn, tmp_path, mistake, cause):
    environment = child_environment(tmp_path / "site", cluster.ports, TXT) | {
        "MATERIALIZER_URI": cluster.uri(**mistake),
        "MATERIALIZER_CONNECT_TIMEOUT": "2s" if "login" not in mistake else "30s",
    }
    for program in [spawn(name, env=environment) for name in ("doctor", "run")]:
        said = "".join(program.communicate(timeout=60))
        assert program.returncode != 0 and cause in said, said
        assert PASSWORD not in said and "Traceback" not in said
