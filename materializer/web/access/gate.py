"""Who is asking: the operator, or a user of the application, whom the request's `user` then describes.

The operator holds `http_token` or, where no kind of token is set up, asked for this machine by name.
"""

from collections.abc import Sequence
from hmac import compare_digest

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from materializer.web.access.tokens import Tokens, User
from materializer.web.addresses import names_loopback
from materializer.web.responses import Refusal, fault_response

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    # A proxy that compresses an event stream holds its messages back.
    "Cache-Control": "no-store, no-transform",
}


class Gate:
    def __init__(
        self, app: ASGIApp, token: str | None, tokens: Tokens | None, for_users: Sequence[Route]
    ) -> None:
        self._app = app
        self._token = token
        self._tokens = tokens
        self._for_users = for_users

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        # Routes see the path as it was sent, so that the view `a%2Fevents` is not the events of `a`.
        scope = {**scope, "path": scope["raw_path"].decode("latin-1")}
        request = Request(scope)
        try:
            scope["user"], app = await self._admit(scope["path"], request), self._app
        except Refusal as refusal:
            app = await fault_response(request, refusal)
        await app(scope, receive, send_with_headers)

    async def _admit(self, path: str, request: Request) -> User | None:
        if path == "/healthz":
            return None
        if self._token is None and self._tokens is None:
            # Any web page can point its own name at 127.0.0.1, but it cannot choose the Host header.
            if names_loopback(request.headers.get("host", "")):
                return None
            cause = "Without a token, this server answers only to localhost and loopback addresses."
            raise Refusal(403, "wrong_host", cause, "Use one of those in the URL, or set `http_token`.")
        given = _bearer_token(request)
        if _holds_no_data(path) or (self._token and compare_digest(given.encode(), self._token.encode())):
            return None
        if self._tokens is None or not given:
            wanted = "the `http_token`" if self._tokens is None else "a user's token, or the `http_token`"
            cause = "The bearer token is missing or wrong."
            raise Refusal(401, "unauthorized", cause, f"Send `Authorization: Bearer` with {wanted}.")
        user = await self._tokens.user_of(given)
        if all(route.matches(request.scope)[0] is Match.NONE for route in self._for_users):
            cause = "A user's token opens only `/events`, and the `/changes`, `/events` and `/wait` of views."
            raise Refusal(403, "operator_only", cause, "Send the `http_token` for the rest.")
        return user


def _holds_no_data(path: str) -> bool:
    return path in ("/", "/client.js") or path.startswith("/dashboard/")


def _bearer_token(request: Request) -> str:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return given.strip() if scheme.lower() == "bearer" else ""
