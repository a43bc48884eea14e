"""The processes of one deployment, which never outlive their owner."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_OPEN_FILES = 64_000


class ProcessGroup:
    """Servers and the directory that they use, which is temporary unless given.

    A terminal sends Ctrl-C to its foreground process group only. This is another, so the owner can
    finish its work before the servers go. If the owner dies instead, reaper.py ends them.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = directory or Path(tempfile.mkdtemp(prefix="materializer-"))
        self._temporary = directory is None
        self._servers: list[subprocess.Popen[bytes]] = []
        watched, self._held_by_servers = os.pipe()
        reaper = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py")), str(watched)]
        self._reaper = subprocess.Popen(
            [*reaper, str(self.directory)] if self._temporary else reaper,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[watched],
            process_group=0,
        )
        os.close(watched)

    def spawn(self, command: Sequence[str], log: BinaryIO) -> subprocess.Popen[bytes]:
        _raise_open_file_limit()
        server = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[self._held_by_servers],
            process_group=self._reaper.pid,
        )
        self._servers.append(server)
        return server

    def close(self) -> None:
        """Kill whatever still runs, and remove a temporary directory."""
        with suppress(ProcessLookupError):
            os.killpg(self._reaper.pid, signal.SIGKILL)
        for server in self._servers:
            server.wait()
        self._reaper.communicate()
        os.close(self._held_by_servers)
        if self._temporary:
            shutil.rmtree(self.directory)


def _raise_open_file_limit() -> None:
    """mongod inherits this limit, holds a file open for each collection and index, and aborts if it cannot.

    The usual 1,024 is soon reached, since dropped collections count until the snapshot window has passed.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
