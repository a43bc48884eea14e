"""A shop for many tenants: a login, and a live screen of the signed-in user's own orders.

    python examples/tenants/app.py

It starts a throwaway MongoDB, which needs the `local` extra, and a daemon. The application itself only writes
orders and signs tokens. The page reads the views of views.yaml from the daemon, which gives each token its
own tenant's rows.
"""

import argparse
import asyncio
import os
import secrets
import socket
import time
from contextlib import AsyncExitStack, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path

import jwt
import structlog
import uvicorn
from pydantic import BaseModel, Field, ValidationError
from pymongo import AsyncMongoClient
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from materializer import Materializer, Settings, Views
from materializer.files import read_views
from materializer.local import ReplicaSet
from materializer.web import serving

VIEWS = [each.definition for each in read_views(Path(__file__).with_name("views.yaml"))]
FIRST_ORDERS = [
    {"org": "acme", "seller": "ada", "customer": "Road Runner", "product": "Bird seed", "amount": 40},
    {"org": "acme", "seller": "bo", "customer": "Coyote", "product": "Anvil", "amount": 2},
    {"org": "globex", "seller": "gus", "customer": "Scorpio", "product": "Rocket", "amount": 100},
]
TENANTS = {"ada": "acme", "bo": "acme", "gus": "globex"}
"""Of each user."""
PASSWORD = secrets.token_urlsafe(6)
SECRET = os.environ.get("MATERIALIZER_JWT_SECRET") or secrets.token_hex(32)
TOKEN_SECONDS = 60


class Login(BaseModel):
    user: str
    password: str


class Order(BaseModel):
    id: str = Field(min_length=1, max_length=100)
    """The page makes it up, so that an order which is sent again is placed only once."""
    product: str = Field(min_length=1, max_length=100)
    customer: str = Field(min_length=1, max_length=100)
    amount: int = Field(gt=0, le=1_000_000)


def application(db, daemon_url):
    # Each tab sends its own session. With a cookie, a sign-in in one tab would change the tenant of them all.
    sessions = {}

    def user_of(request):
        if (user := sessions.get(request.headers.get("x-session"))) is None:
            raise HTTPException(401, "Sign in first.")
        return user

    async def page(request):
        return FileResponse(Path(__file__).with_name("index.html"))

    async def sign_in(request):
        login = Login.model_validate_json(await request.body())
        if login.user not in TENANTS or not secrets.compare_digest(
            login.password.encode(), PASSWORD.encode()
        ):
            raise HTTPException(401, "The user or the password is wrong.")
        sessions[session := secrets.token_hex(16)] = login.user
        return PlainTextResponse(session)

    async def sign_out(request):
        sessions.pop(request.headers.get("x-session"), None)
        return Response(status_code=204)

    async def token(request):
        user = user_of(request)
        claims = {"sub": user, "org": TENANTS[user], "exp": int(time.time()) + TOKEN_SECONDS}
        return JSONResponse({"token": jwt.encode(claims, SECRET), "daemon": daemon_url, **claims})

    async def order(request):
        """Answers with the time of the write, which the page then waits for."""
        user, placed = user_of(request), Order.model_validate_json(await request.body())
        fields = {
            "org": TENANTS[user],
            "seller": user,
            "at": datetime.now(UTC),
            **placed.model_dump(exclude={"id"}),
        }
        async with db.client.start_session() as session:
            once = {"_id": f"{user}/{placed.id}"}
            await db.orders.update_one(once, {"$setOnInsert": fields}, upsert=True, session=session)
            return PlainTextResponse(f"{session.operation_time.time}.{session.operation_time.inc}")

    async def refuse(request, error):
        fault = error.errors()[0]
        return PlainTextResponse(": ".join([*map(str, fault["loc"]), fault["msg"]]), 400)

    posts = {"/sign-in": sign_in, "/sign-out": sign_out, "/token": token, "/orders": order}
    routes = [Route("/", page), *(Route(path, answer, methods=["POST"]) for path, answer in posts.items())]
    return Starlette(routes=routes, exception_handlers={ValidationError: refuse})


async def start_daemon(stack, db, uri, origin):
    settings = Settings(
        uri=uri, database=db.name, http="127.0.0.1:0", jwt_secret=SECRET, allowed_origins=[origin]
    )
    daemon = await stack.enter_async_context(Materializer(settings))
    return (await stack.enter_async_context(serving(daemon, db, settings)))[0]


async def serve(uri, database, daemon_url, listener):
    origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with AsyncMongoClient(uri) as client, AsyncExitStack() as stack:
        db = client[database]
        daemon_url = daemon_url or await start_daemon(stack, db, uri, origin)
        if not await db.orders.find_one():
            await db.orders.insert_many({**order, "at": datetime.now(UTC)} for order in FIRST_ORDERS)
        for view in VIEWS:
            await Views(db).declare(view)
        for view in VIEWS:
            await Views(db).wait(view["_id"])
        print(f"Open {origin} and sign in as ada, bo or gus, with the password {PASSWORD}", flush=True)
        await uvicorn.Server(uvicorn.Config(application(db, daemon_url), log_level="warning")).serve(
            [listener]
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, default=0, help="of the page. Default: any that is free")
    parser.add_argument("--uri", help="a replica set to use in place of a throwaway one")
    parser.add_argument(
        "--daemon", help="the URL of daemons of your own, which have MATERIALIZER_JWT_SECRET too"
    )
    parser.add_argument("--database", default="tenants_example")
    arguments = parser.parse_args()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    with (
        suppress(KeyboardInterrupt),
        socket.create_server(("127.0.0.1", arguments.port)) as listener,
        nullcontext() if arguments.uri else ReplicaSet() as server,
    ):
        asyncio.run(serve(arguments.uri or server.uri, arguments.database, arguments.daemon, listener))


if __name__ == "__main__":
    main()
