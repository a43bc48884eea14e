"""A webhook endpoint that keeps a copy of a view, and fails as it is told to."""

import asyncio
import json
from collections import deque
from contextlib import suppress
from http.client import parse_headers
from io import BytesIO

from standardwebhooks import Webhook

SECRET = "whsec_" + "c2VjcmV0" * 5


class Receiver:
    """Each request takes the next of `script`: a status with headers, or "slow" or "crash" after applying."""

    def __init__(self):
        self.script = deque()
        self.requests = []
        self.rows = {}
        self.partitions = {}
        """The rows of each partition, by its JSON. `rows` has those of the last page's."""
        self.sizes, self.headers, self.most_bytes = [], {}, float("inf")
        self.port = 0
        self._applied, self._latest = set(), ""
        self._writers = set()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/hook?token=t0ps3cret"

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self.port)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *exc_info):
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()
        await self._server.wait_closed()

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        with suppress(asyncio.IncompleteReadError, ConnectionError):  # the sender was killed
            line, _, rest = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")
            headers = dict(parse_headers(BytesIO(rest)))
            message = Webhook(SECRET).verify(
                await reader.readexactly(int(headers["Content-Length"])), headers
            )
            self.requests.append((line.decode(), headers["webhook-id"], message))
            self.headers = headers
            self.sizes.append(int(headers["Content-Length"]))
            answer = self.script.popleft() if self.script else "200 OK"
            answer = "413 Too large" if self.sizes[-1] > self.most_bytes else answer
            if answer in ("200 OK", "slow", "crash"):
                self._apply(headers["webhook-id"], message)
            if answer == "slow":
                await reader.read()
            elif answer != "crash":
                writer.write(f"HTTP/1.1 {answer}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode())
        writer.close()

    def _apply(self, message_id, message):
        if message_id in self._applied:
            return
        assert message["timestamp"] > self._latest
        self._applied.add(message_id)
        self._latest, page = message["timestamp"], message["data"]
        self.rows = self.partitions.setdefault(json.dumps(page["partition"]), {})
        if page["reset"]:
            self.rows.clear()
        self.rows.update({row["key"]: row["value"] for row in page["changed"]})
        for key in page["deleted"]:
            self.rows.pop(key, None)
