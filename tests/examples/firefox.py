"""Firefox through WebDriver, with the few methods of Playwright's that a test needs.

Playwright itself drives only its own build of Firefox. This one is installed on first use, as MongoDB is.
"""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress

import httpx

from materializer.local.binaries import Package, installed
from tests.support.harness import PATIENCE, eventually

_FIREFOX = Package("firefox-webdriver", "Firefox", ("firefox", "geckodriver"), "run the other tests alone")
_OFFLINE = {"network.dns.disabled": True}
"""The tests use only addresses, and Firefox would look up Mozilla's hosts."""


class Window:
    def __init__(self, http):
        self._http = http

    async def send(self, path, **body):
        response = await self._http.post(path, json=body)
        assert response.is_success, response.text
        return response.json()["value"]

    async def new_page(self):
        return Tab(self, (await self.send("window/new", type="tab"))["handle"])


class Tab:
    def __init__(self, window, handle):
        self._window, self._handle = window, handle

    async def _send(self, path, **body):
        await self._window.send("window", handle=self._handle)
        return await self._window.send(path, **body)

    async def _find(self, selector):
        """Waits until the element can be used."""
        usable = (
            "(css) => [...document.querySelectorAll(css)].find((it) => it.checkVisibility() && !it.disabled)"
        )
        return await eventually(lambda: self.evaluate(usable, selector))

    async def goto(self, url):
        await self._send("url", url=url)

    async def reload(self):
        await self._send("refresh")

    async def evaluate(self, function, argument=None):
        return await self._send("execute/sync", script=f"return ({function})(arguments[0])", args=[argument])

    async def fill(self, selector, text):
        [element] = (await self._find(selector)).values()
        await self._send(f"element/{element}/clear")
        await self._send(f"element/{element}/value", text=text)

    async def click(self, selector):
        [element] = (await self._find(selector)).values()
        await self._send(f"element/{element}/click")

    async def dblclick(self, selector):
        move = {"type": "pointerMove", "origin": await self._find(selector), "x": 0, "y": 0}
        click = [{"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]
        await self._send(
            "actions", actions=[{"type": "pointer", "id": "mouse", "actions": [move, *click * 2]}]
        )


@asynccontextmanager
async def firefox_window():
    prefix = await asyncio.to_thread(installed, _FIREFOX)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    quiet = dict.fromkeys(("stdout", "stderr"), asyncio.subprocess.DEVNULL)
    driver = await asyncio.create_subprocess_exec(
        prefix / "bin/geckodriver", f"--port={port}", "--websocket-port=0", **quiet
    )
    try:
        async with httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", timeout=2 * PATIENCE, trust_env=False
        ) as http:

            async def answers():
                with suppress(httpx.ConnectError):
                    return await http.get("status")

            await eventually(answers)
            options = {
                "binary": str(prefix / "bin/FirefoxApp/firefox"),
                "args": ["-headless"],
                "prefs": _OFFLINE,
            }
            window = Window(http)
            session = await window.send(
                "session", capabilities={"alwaysMatch": {"moz:firefoxOptions": options}}
            )
            http.base_url = own = http.base_url.join(f"session/{session['sessionId']}")
            try:
                yield window
            finally:
                await http.delete(own)
    finally:
        driver.terminate()
        await driver.wait()
