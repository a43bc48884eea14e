"""Who may read: the holder of the token or, where there is none, a client that asked for this machine."""

from hmac import compare_digest

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from materializer.web.addresses import names_loopback
from materializer.web.responses import Refusal, fault_response

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Access:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        # Routes see the path as it was sent, so that the view `a%2Fevents` is not the events of `a`.
        scope = {**scope, "path": scope["raw_path"].decode("latin-1")}
        request = Request(scope)
        refusal = self._refusal(scope["path"], request)
        app = await fault_response(request, refusal) if refusal else self._app
        await app(scope, receive, send_with_headers)

    def _refusal(self, path: str, request: Request) -> Refusal | None:
        if path == "/healthz":
            return None
        if self._token is None:
            # Any web page can point its own name at 127.0.0.1, but it cannot choose the Host header.
            if names_loopback(request.headers.get("host", "")):
                return None
            cause = "Without a token, this server answers only to localhost and loopback addresses."
            return Refusal(403, "wrong_host", cause, "Use one of those in the URL, or set `http_token`.")
        if _holds_no_data(path) or _bears(request, self._token):
            return None
        cause = "The bearer token is missing or wrong."
        return Refusal(401, "unauthorized", cause, "Send `Authorization: Bearer` with the `http_token`.")


def _holds_no_data(path: str) -> bool:
    return path == "/" or path.startswith("/dashboard/")


def _bears(request: Request, token: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and compare_digest(given.strip().encode(), token.encode())
