"""The answers about views, which only the operator gets."""

import asyncio
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import bson
from starlette.requests import Request
from starlette.responses import Response

from materializer.client import Views
from materializer.client.reports import Report, read_report, read_reports, statuses_of
from materializer.errors import ViewError
from materializer.pipeline.stages import collections_in
from materializer.settings import Settings
from materializer.views.definition import Definition
from materializer.views.status import Status
from materializer.web.feeds.logs import read_facts
from materializer.web.panels.failures import with_documents
from materializer.web.panels.first_view import first_view
from materializer.web.panels.history import LagHistory
from materializer.web.panels.partitions import find_partitions
from materializer.web.panels.rows import read_rows
from materializer.web.parameters import (
    ListQuery,
    PartitionsQuery,
    RowsQuery,
    query_of,
    view_name,
)
from materializer.web.responses import PATIENCE, json_response
from storage.server.driver import CODEC, Database


class Endpoints:
    def __init__(self, db: Database, history: LagHistory, settings: Settings) -> None:
        self._db = db
        self._history = history
        self._uri = settings.uri
        self._views = Views(db, partition_field=settings.partition_field)

    async def views(self, request: Request) -> Response:
        async with asyncio.timeout(PATIENCE):
            reports = list((await read_reports(self._db)).values())
            statuses = await statuses_of(self._db, reports)
        return json_response({"database": self._db.name, "views": list(map(_summary, reports, statuses))})

    async def view(self, request: Request) -> Response:
        name, explanation = view_name(request), None
        async with asyncio.timeout(PATIENCE):
            report = await read_report(self._db, name)
            [status] = await statuses_of(self._db, [report])
            with suppress(ViewError):  # a refused view has no plan, and its status says why
                explanation = asdict(await self._views.explain(name))
        more = {
            "definition": report.definition,
            "explanation": explanation,
            "lag_history": self._history.of(name),
        }
        return json_response({**_summary(report, status), **more})

    async def rows(self, request: Request) -> Response:
        query = query_of(request, RowsQuery)
        async with asyncio.timeout(PATIENCE):
            rows = await read_rows(self._db, await read_facts(self._db, view_name(request)), query, PATIENCE)
        return await asyncio.to_thread(json_response, rows)

    async def failures(self, request: Request) -> Response:
        query = query_of(request, ListQuery)
        async with asyncio.timeout(PATIENCE):
            failures = await self._views.failures(name := view_name(request))
            report = await read_report(self._db, name)
            return json_response(await with_documents(self._db, report, failures, query.offset))

    async def first_view(self, request: Request) -> Response:
        async with asyncio.timeout(PATIENCE):
            return json_response(await first_view(self._db, self._uri))

    async def partitions(self, request: Request) -> Response:
        query = query_of(request, PartitionsQuery)
        async with asyncio.timeout(PATIENCE):
            view = await read_facts(self._db, view_name(request))
            return json_response(await find_partitions(self._db, view, query.containing, PATIENCE))


def _summary(report: Report, status: Status) -> dict[str, Any]:
    collections = _collections_read(bson.encode(report.definition))
    return {**status.as_dict(), "collections": collections}


@lru_cache(maxsize=4096)  # a dashboard asks about every view, again and again
def _collections_read(definition: bytes) -> tuple[str, ...]:
    """List the collections that a view reads, with its source first. A refused view reads none."""
    try:
        view = Definition.parse(bson.decode(definition, CODEC))
    except ViewError:
        return ()
    return (view.source, *sorted(collections_in(view.pipeline) - {view.source}))
