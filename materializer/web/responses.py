"""Bodies in relaxed Extended JSON, and the status that each fault gets."""

from collections.abc import Mapping
from typing import Any

import structlog
from bson import json_util
from pymongo.errors import PyMongoError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from materializer.errors import MaterializerError
from materializer.logs import told
from storage import Page, StorageError
from storage.server.faults import message_of

log = structlog.get_logger()

PATIENCE = 15.0
"""Seconds that the database gets to answer."""
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    405: {"Allow": "GET, HEAD"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
FAULTS = (HTTPException, MaterializerError, StorageError, PyMongoError, TimeoutError)


class Refusal(MaterializerError):
    def __init__(self, status: int, code: str, cause: str, next_step: str) -> None:
        super().__init__(cause, next_step)
        self.status = status
        self.code = code


def as_json(body: Any) -> str:
    return json_util.dumps(body, json_options=json_util.RELAXED_JSON_OPTIONS, separators=(",", ":"))


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(as_json(body), status, headers, media_type="application/json")


def page_body(page: Page) -> dict[str, Any]:
    return {
        "version": page.version,
        "changed": [row._asdict() for row in page.changed],
        "deleted": page.deleted,
        "tombstones": [{**each._asdict(), "identity": each.identity} for each in page.tombstones],
        "reset": page.reset,
        "has_more": page.has_more,
        "as_of": page.as_of,
    }


async def fault_response(request: Request, error: Exception) -> Response:
    status, body = described(error, for_user=bool(request.scope.get("user")))
    return json_response(body, status, _HEADERS.get(status))


def described(error: Exception, *, for_user: bool) -> tuple[int, dict[str, Any]]:
    """The status and the body that tell a client of an error."""
    refusal = _refusal_for(error)
    text = str(refusal)
    # The database's and the storage's own words name hosts and collections, which are not for users.
    if for_user and isinstance(error, PyMongoError | StorageError):
        log.warning("reading_for_user_failed", error=text if isinstance(error, StorageError) else told(error))
        text = "The view cannot be read at present. Try again; the daemon's log has the cause."
    return refusal.status, {"error": text, "error_code": refusal.code}


def _refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        if error.status_code == 405:
            return Refusal(405, "read_only", "This server is read-only.", "Use GET.")
        return Refusal(error.status_code, "unknown_path", "Nothing is served at this path.", "Check the URL.")
    if isinstance(error, PyMongoError | TimeoutError):
        cause = f"The database did not answer: {message_of(error).partition(', Timeout:')[0] or 'timed out'}."
        return Refusal(503, "database_unavailable", cause, "Try again; `materializer doctor` checks it.")
    code = getattr(error, "code", "unreadable")
    return Refusal(404 if code == "unknown_view" else 409, code, str(error), "")
