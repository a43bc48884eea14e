"""The routes of the two listeners."""

from pathlib import Path

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from materializer.clock import Clock
from materializer.daemon import Materializer
from materializer.settings import Settings
from materializer.web.access.gate import Gate
from materializer.web.access.tokens import Tokens
from materializer.web.addresses import accepts_jwts, origins_of, token_of
from materializer.web.endpoints import Endpoints
from materializer.web.feed_endpoints import FeedEndpoints
from materializer.web.feeds.followers import Followers
from materializer.web.feeds.waits import Waits
from materializer.web.metrics import Scrape
from materializer.web.panels.history import LagHistory
from materializer.web.responses import FAULTS, fault_response, json_response
from storage.server.driver import Database

_DASHBOARD = Path(__file__).with_name("dashboard")
_CLIENT = Path(__file__).with_name("javascript") / "client.js"
# Not from `mimetypes`, which on Windows may call a script plain text, and browsers then refuse to run it.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def full_app(
    daemon: Materializer,
    db: Database,
    followers: Followers,
    waits: Waits,
    history: LagHistory,
    settings: Settings,
    clock: Clock,
) -> ASGIApp:
    endpoints, of_feeds = Endpoints(db, history, settings), FeedEndpoints(db, followers, waits, settings)
    feeds = [
        Route("/events", of_feeds.events_of_many),
        Route("/views/{name:path}/changes", of_feeds.changes),
        Route("/views/{name:path}/events", of_feeds.events),
        Route("/views/{name:path}/wait", of_feeds.wait),
    ]
    app = _app(
        *_monitoring_routes(daemon, db),
        *_file_routes(),
        Route("/views", endpoints.views),
        Route("/first-view", endpoints.first_view),
        *feeds,
        Route("/views/{name:path}/rows", endpoints.rows),
        Route("/views/{name:path}/partitions", endpoints.partitions),
        Route("/views/{name:path}/failures", endpoints.failures),
        Route("/views/{name:path}", endpoints.view),
    )
    tokens = Tokens(settings, clock) if accepts_jwts(settings) else None
    return CORSMiddleware(
        Gate(app, token_of(settings), tokens, for_users=feeds),
        allow_origins=origins_of(settings),
        allow_headers=["Authorization", "Last-Event-ID"],
        expose_headers=["Retry-After"],
    )


def monitoring_app(daemon: Materializer, db: Database) -> ASGIApp:
    return _app(*_monitoring_routes(daemon, db))


def _app(*routes: Route) -> Starlette:
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(FAULTS, fault_response))


def _monitoring_routes(daemon: Materializer, db: Database) -> list[Route]:
    async def health(request: Request) -> Response:
        if daemon.healthy:
            return json_response({"healthy": True})
        error = "The daemon's own ticks are not coming back. Check the database and the daemon's log."
        if daemon.failing:  # this route needs no token, so it names no view and quotes no error
            error = f"The daemon keeps failing ({', '.join(daemon.failing)}). See its log."
        return json_response({"healthy": False, "error": error, "error_code": "unhealthy"}, 503)

    # A coroutine, so that it runs in the daemon's loop and nothing changes while it collects.
    async def metrics(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(await Scrape.of(daemon.metrics, db)), media_type=media_type)

    return [Route("/healthz", health), Route("/metrics", metrics)]


def _file_routes() -> list[Route]:
    files = {"/": _DASHBOARD / "index.html", "/client.js": _CLIENT}
    for file in _DASHBOARD.rglob("*"):
        if file.suffix in _MEDIA_TYPES and file.name != "index.html":
            files[f"/dashboard/{file.relative_to(_DASHBOARD).as_posix()}"] = file
    return [_file_route(path, file) for path, file in files.items()]


def _file_route(path: str, file: Path) -> Route:
    content = file.read_bytes()

    async def send(request: Request) -> Response:
        return Response(content, media_type=_MEDIA_TYPES[file.suffix])

    return Route(path, send)
