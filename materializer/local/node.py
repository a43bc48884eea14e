"""One mongod or mongos process."""

import json
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pymongo import MongoClient

from materializer.errors import MaterializerError
from materializer.local.ports import HOST
from materializer.local.process_group import ProcessGroup

PATIENCE_SECONDS = 90

_MONGOD_OPTIONS = {"--wiredTigerCacheSizeGB": "1"}
_MONGOD_PARAMETERS = {
    # By default a replica set member lingers for 15 s after SIGTERM.
    "shutdownTimeoutMillisForSignaledShutdown": 0,
    "diagnosticDataCollectionEnabled": False,
}


class Node:
    """A server that keeps its port and its data when it is stopped or killed, and started again."""

    def __init__(self, group: ProcessGroup, name: str, port: int, command: Sequence[str]) -> None:
        self.port = port
        self.address = f"{HOST}:{port}"
        self.log = group.directory / f"{name}.log"
        self._group = group
        self._command = [*command, "--port", str(port), "--bind_ip", HOST, "--nounixsocket"]
        self._process: subprocess.Popen[bytes] | None = None
        self._log_start = 0

    @property
    def pid(self) -> int:
        """The id of the process that was started last."""
        if self._process is None:
            raise MaterializerError(f"The server at {self.address} has not been started.", "Call start().")
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self, *, wait: bool = True) -> None:
        """Start the server unless it is running, and wait until it takes connections."""
        if not self.running:
            with self.log.open("ab") as log:
                self._log_start = log.tell()
                try:
                    self._process = self._group.spawn(self._command, log)
                except OSError as error:
                    raise MaterializerError(
                        f"Cannot run {self._command[0]}: {error.strerror}.",
                        "Set MATERIALIZER_MONGOD to a mongod that was built for this machine.",
                    ) from error
        if wait:
            self._wait_until_listening()

    def stop(self) -> None:
        """Shut down cleanly, or be killed if that takes too long."""
        if self._process is not None:
            self._process.terminate()
            self._process.send_signal(signal.SIGCONT)
            try:
                self._process.wait(PATIENCE_SECONDS)
            except subprocess.TimeoutExpired:
                self.kill()

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def connect(self, **options: Any) -> MongoClient[dict[str, Any]]:
        """Return a client of this server alone, for the caller to close."""
        return MongoClient(HOST, self.port, directConnection=True, **options)

    def check_running(self) -> None:
        """Raise with the reason from the log if the server has exited."""
        if self._process is not None and not self.running:
            raise MaterializerError(
                f"{self._command[0]} exited with status {self._process.returncode}: "
                f"{_reason(self._read_log()).rstrip('.')}.",
                "Correct that and start again, or set MATERIALIZER_MONGOD to another mongod.",
            )

    def _wait_until_listening(self) -> None:
        # The log, unlike a connection, cannot be answered by a stranger that took the port first.
        for _ in attempts(f"the server at {self.address} to listen"):
            self.check_running()
            if '"msg":"Waiting for connections"' in self._read_log():
                return

    def _read_log(self) -> str:
        with self.log.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")


def mongod_node(
    group: ProcessGroup,
    name: str,
    port: int,
    mongod: Path,
    parameters: Mapping[str, object],
    options: Sequence[str],
) -> Node:
    """Return a mongod that is not yet started, with its data under `name` in the group's directory."""
    data = group.directory / name
    data.mkdir(exist_ok=True)
    given = {option.partition("=")[0] for option in options}
    defaults = [f"{flag}={value}" for flag, value in _MONGOD_OPTIONS.items() if flag not in given]
    settings = parameter_options({**_MONGOD_PARAMETERS, **parameters})
    return Node(group, name, port, [str(mongod), "--dbpath", str(data), *defaults, *options, *settings])


def parameter_options(parameters: Mapping[str, object]) -> list[str]:
    return [
        f"--setParameter={name}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in parameters.items()
    ]


def start_together(nodes: Sequence[Node]) -> None:
    for node in nodes:
        node.start(wait=False)
    for node in nodes:
        node._wait_until_listening()


def attempts(awaited: str) -> Iterator[None]:
    """Yield at short intervals, and raise when patience runs out."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        yield
        time.sleep(0.02)
    raise MaterializerError(
        f"Waited {PATIENCE_SECONDS} s for {awaited}.", "Check the machine's load and free disk space."
    )


def _reason(log: str) -> str:
    """Return the first errors of a log, since those that follow are only their consequences."""
    faults = []
    for line in filter(None, log.splitlines()):
        try:
            entry = json.loads(line)
            if entry["s"] in ("E", "F"):
                faults.append(f"{entry['msg']} {json.dumps(entry['attr']) if 'attr' in entry else ''}")
        except (ValueError, TypeError, KeyError):
            # Complaints about options, and those of the system's loader, are plain text.
            faults.append(line)
    return "; ".join(fault.strip()[:500] for fault in faults[:2]) or "its log gives no reason"
