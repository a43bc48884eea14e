"""A directory in which a replica set keeps its data between starts."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from materializer.errors import ConfigError
from materializer.local.ports import free_port, is_free


@contextmanager
def claim(directory: Path) -> Iterator[None]:
    """Make the directory if need be, and keep every other replica set out of it meanwhile."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = (directory / "owner.lock").open("w")
    except OSError as error:
        raise ConfigError(
            f"Cannot keep data in {directory}: {error.strerror}.", "Choose a directory that you can write to."
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"{directory} is in use by another local replica set.",
                "Stop that one, or choose another directory.",
            ) from None
        yield


def choose_ports(directory: Path, nodes: int, first: int | None) -> list[int]:
    """Return a port for each node: `first` and up if given, else its last one if that is free."""
    record = directory / "ports"
    last = [int(port) for port in record.read_text().split()] if record.exists() else []
    if last and len(last) != nodes:
        raise ConfigError(
            f"{directory} holds a replica set of {len(last)} node(s), not {nodes}.",
            "Ask for the same number, or choose another directory.",
        )
    if first is not None:
        ports = [_required(port) for port in range(first, first + nodes)]
    elif last:
        ports = [port if is_free(port) else free_port() for port in last]
    else:
        ports = [free_port() for _ in range(nodes)]
    record.write_text(" ".join(map(str, ports)))
    return ports


def _required(port: int) -> int:
    if not 0 < port < 65536:
        raise ConfigError(f"{port} is not a port.", "Choose one from 1 to 65535.")
    if not is_free(port):
        raise ConfigError(f"Port {port} is taken or reserved.", "Choose another, or none to get a free one.")
    return port
