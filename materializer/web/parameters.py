"""What a request asks for."""

import re
from itertools import cycle
from typing import Literal, NamedTuple, TypeVar
from urllib.parse import unquote

from bson import Timestamp
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from starlette.requests import Request

from materializer.durations import Duration
from materializer.web.responses import Refusal
from storage import InvalidVersion
from storage.reading.size import MAX_BYTES
from storage.reading.version import parse_version

NOW = "now"
"""As `since`: the end of the log."""
MAX_LIMIT = 10_000
MAX_WAIT = 300
MAX_VIEWS = 100
"""Of one stream. It is as many as can be `together`."""
_LONGEST_KEY = 65_536
_TIME = re.compile(r"([0-9]{1,10})\.([0-9]{1,10})")

_EXPECTED = {
    "since": f"Pass the `version` of a page, `{NOW}`, or nothing to read from the start.",
    "limit": f"Pass a whole number from 1 to {MAX_LIMIT}.",
    "max_bytes": f"Pass a whole number from 1 to {MAX_BYTES}.",
    "partition": "Pass the partition as text.",
    "containing": "Pass at most 200 characters.",
    "offset": "Pass a whole number from 0.",
    "order": "Pass `key` or `changed`.",
    "key": f"Pass at most {_LONGEST_KEY} characters.",
    "wait": f"Pass from 0 to {MAX_WAIT} seconds, such as 30 or 500ms.",
    "timeout": f"Pass from 0 to {MAX_WAIT} seconds, such as 30 or 500ms.",
    "after": "Pass the write's `operationTime` as SECONDS.INCREMENT, such as 1767225600.3.",
}


class EventsQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    since: str | None = None
    limit: int = Field(default=1000, ge=1, le=MAX_LIMIT)
    max_bytes: int = Field(default=MAX_BYTES, ge=1, le=MAX_BYTES)
    partition: str | None = None

    @field_validator("since")
    @classmethod
    def _a_version(cls, since: str) -> str:
        if since != NOW:
            try:
                parse_version(since)
            except InvalidVersion:
                raise ValueError("not a version") from None
        return since


class ChangesQuery(EventsQuery):
    wait: Duration = Field(default=0, le=MAX_WAIT)


class WaitQuery(BaseModel):
    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)

    after: Timestamp
    timeout: Duration = Field(default=30, le=MAX_WAIT)
    partition: str | None = None

    @field_validator("after", mode="before")
    @classmethod
    def _a_time(cls, after: str) -> Timestamp:
        if not (match := _TIME.fullmatch(after)):
            raise ValueError("not a time")
        return Timestamp(int(match[1]), int(match[2]))


class Asked(NamedTuple):
    """One view of a stream."""

    name: str
    query: EventsQuery


class ListQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    offset: int = Field(default=0, ge=0, lt=2**53)


class RowsQuery(ListQuery):
    order: Literal["key", "changed"] = "key"
    key: str | None = Field(default=None, max_length=_LONGEST_KEY)
    partition: str | None = None


class PartitionsQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    containing: str = Field(default="", max_length=200)


Query = TypeVar("Query", bound=BaseModel)


def view_name(request: Request) -> str:
    """`?name=` is for the names `.` and `..`, which clients take out of a path however they are spelled."""
    return request.query_params.get("name") or unquote(request.path_params["name"])


def query_of(request: Request, model: type[Query], **overrides: str | None) -> Query:
    """An empty parameter counts as left out."""
    items = (*request.query_params.items(), *overrides.items())
    return _validated(model, {name: value for name, value in items if value and name != "name"})


def views_asked_for(request: Request) -> list[Asked]:
    """The views of `/events`, each with its own version and partition."""
    params = request.query_params
    names, partitions = params.getlist("view"), params.getlist("partition") or [""]
    # A browser reconnects to the URL that it began with, so the header is the later of the two.
    versions = (request.headers.get("last-event-id") or params.get("since", "")).split(".")
    if not names or not all(names):
        raise Refusal(400, "bad_parameter", "`view` is missing or empty.", "Name each view: ?view=a&view=b.")
    if len(names) > MAX_VIEWS:
        cause = f"A stream can have {MAX_VIEWS} views, and this one asks for {len(names):,}."
        raise Refusal(400, "too_many_views", cause, "Divide them among several streams.")
    if versions in ([""], ["0"], [NOW]):
        versions *= len(names)
    if len(versions) != len(names):
        cause = "`since` or Last-Event-ID is the id of a stream with other views."
        raise Refusal(400, "bad_parameter", cause, "Pass a version for each `view`, with dots between them.")
    if len(partitions) not in (1, len(names)):
        cause = f"There are {len(partitions)} of `partition` for {len(names)} of `view`."
        raise Refusal(400, "bad_parameter", cause, "Pass one for all, or one for each, which can be empty.")
    common = {name: value for name, value in params.items() if name != "view"}
    asked = []
    for name, since, partition in zip(names, versions, cycle(partitions)):
        given = {**common, "since": since, "partition": partition}
        asked.append(Asked(name, _validated(EventsQuery, {k: value for k, value in given.items() if value})))
    if len({(name, query.partition) for name, query in asked}) < len(asked):
        raise Refusal(400, "bad_parameter", "A `view` is asked for twice.", "Name each once for a partition.")
    return asked


def _validated(model: type[Query], given: dict[str, str]) -> Query:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
    if name not in model.model_fields:
        known = ", ".join(model.model_fields)
        raise Refusal(400, "bad_parameter", f"There is no parameter {name!r:.80}.", f"Use {known}.")
    problem = f"cannot be {given[name]!r:.80}" if name in given else "is missing"
    raise Refusal(400, "bad_parameter", f"`{name}` {problem}.", _EXPECTED[name])
