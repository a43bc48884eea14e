"""`Views` and `ViewStorage` on a blocking `MongoClient`, for Django, Flask and scripts."""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from pymongo.database import Database

from materializer import client
from storage.server.driver import run_blocking

__all__ = ["ViewStorage", "Views"]

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(method(self._async, *args, **kwargs))

    return call


def _checked(db: Database[Any]) -> Database[Any]:
    if not isinstance(db, Database):
        raise TypeError(
            "materializer.sync needs a database of a blocking MongoClient. Otherwise use materializer.Views."
        )
    return db


class Views:
    """`materializer.Views` for a database of a blocking `MongoClient`, with the same methods."""

    def __init__(self, db: Database[Any], **options: Any) -> None:
        self._async = client.Views(_checked(db), **options)

    declare = _blocking(client.Views.declare)
    definition = _blocking(client.Views.definition)
    status = _blocking(client.Views.status)
    list = _blocking(client.Views.list)
    wait = _blocking(client.Views.wait)
    refresh = _blocking(client.Views.refresh)
    failures = _blocking(client.Views.failures)
    explain = _blocking(client.Views.explain)
    verify = _blocking(client.Views.verify)
    preview = _blocking(client.Views.preview)
    estimate = _blocking(client.Views.estimate)
    filter = _blocking(client.Views.filter)
    pause = _blocking(client.Views.pause)
    resume = _blocking(client.Views.resume)
    remove = _blocking(client.Views.remove)
    erase = _blocking(client.Views.erase)
    reset = _blocking(client.Views.reset)


class ViewStorage:
    """`materializer.ViewStorage` for a database of a blocking `MongoClient`, with the same methods."""

    def __init__(self, db: Database[Any], name: str, **options: Any) -> None:
        self._async = client.ViewStorage(_checked(db), name, **options)

    get = _blocking(client.ViewStorage.get)
    get_many = _blocking(client.ViewStorage.get_many)
    find = _blocking(client.ViewStorage.find)
    count = _blocking(client.ViewStorage.count)
    set = set_many = delete = delete_many = clear = _blocking(client.ViewStorage.set)
