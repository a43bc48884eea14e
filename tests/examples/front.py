"""A reverse proxy such as sites have: it compresses, and sends `/live/…` to one of several daemons."""

import asyncio
import re
import zlib
from contextlib import asynccontextmanager, suppress

PREFIX = "/live"


class Front:
    def __init__(self, app_port, daemon_ports):
        self.app_port, self.daemon_ports = app_port, daemon_ports
        self.url = None
        self._streams = {}
        self.compressed = 0
        self._tasks = set()

    @property
    def streams(self):
        """The port of the daemon for each event stream that is open."""
        return list(self._streams.values())

    def cut_streams(self):
        for task in self._streams:
            task.cancel()

    async def _serve(self, from_client, to_client):
        self._tasks.add(asyncio.current_task())
        try:
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                await self._pass_on(from_client, to_client)
        finally:
            to_client.close()

    async def _pass_on(self, from_client, to_client):
        line, _, headers = (await from_client.readuntil(b"\r\n\r\n")).decode().partition("\r\n")
        method, path, _ = line.split()
        # A server that answers and closes before the body has come would reset the connection.
        length = re.search(r"^content-length: (\d+)", headers, re.IGNORECASE | re.MULTILINE)
        body = await from_client.readexactly(int(length[1]) if length else 0)
        for port in self.daemon_ports if path.startswith(f"{PREFIX}/") else [self.app_port]:
            with suppress(ConnectionError):
                from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
                break
        else:
            return to_client.write(b"HTTP/1.0 502 Bad Gateway\r\n\r\n")
        to_server.write(f"{method} {path.removeprefix(PREFIX)} HTTP/1.0\r\n{headers}".encode() + body)
        sending = asyncio.create_task(_copy(from_client, to_server))
        if path.startswith(f"{PREFIX}/events"):
            self._streams[asyncio.current_task()] = port
        try:
            await self._answer(from_server, to_client)
        finally:
            self._streams.pop(asyncio.current_task(), None)
            sending.cancel()
            to_server.close()

    async def _answer(self, from_server, to_client):
        """A compressor holds back what it has been given, until it has a block or the end."""
        head = (await from_server.readuntil(b"\r\n\r\n")).decode()
        if "no-transform" in head:
            to_client.write(head.encode())
            return await _copy(from_server, to_client)
        lines = [line for line in head.splitlines() if line and not line.startswith("content-length")]
        to_client.write("\r\n".join([*lines, "content-encoding: gzip", "", ""]).encode())
        to_client.write(zlib.compress(await from_server.read(), wbits=31))
        self.compressed += 1
        return None


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
    writer.close()


@asynccontextmanager
async def front(app_port, daemon_ports):
    proxy = Front(app_port, daemon_ports)
    listener = await asyncio.start_server(proxy._serve, "127.0.0.1", 0)
    proxy.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    try:
        yield proxy
    finally:
        listener.close()
        for task in proxy._tasks:
            task.cancel()
        await asyncio.gather(*proxy._tasks)
