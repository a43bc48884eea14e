"""Free ports on loopback."""

import random
import socket

from materializer.errors import ConfigError

HOST = "127.0.0.1"

# Below the range that the system hands to outgoing connections, one of which could
# otherwise take the port of a node between its stop and its next start.
_PORTS = range(20_000, 32_000)
_handed_out: set[int] = set()


def free_port() -> int:
    # Not the shared generator, which processes that run side by side may have seeded alike.
    for port in random.SystemRandom().sample(_PORTS, 100):
        if port not in _handed_out and is_free(port):
            _handed_out.add(port)
            return port
    raise ConfigError(f"Cannot find a free port on {HOST}.", "Check that the loopback interface is up.")


def is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True
