"""Connecting, and finding out whether the server can do what views need."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self

from pymongo import AsyncMongoClient, ReadPreference
from pymongo.errors import ConfigurationError, ConnectionFailure, InvalidName, OperationFailure
from pymongo.read_concern import ReadConcern

from materializer.catalog.uri import reduced
from materializer.databases import SYSTEM_DATABASES, sibling
from materializer.errors import ConfigError, ViewError
from materializer.settings import Settings
from materializer.views.definition import Definition
from storage.server.driver import CODEC, MAJORITY, Database, Document, resolved
from storage.server.faults import ATLAS_ERROR, Fault, fault_of, message_of

_WIRE_VERSION_OF_7_0, _WIRE_VERSION_OF_8_0 = 21, 25
_AUTHENTICATION_FAILED = 18
# A missing database or index, and a collation that differs from a standard view's, which is inlined.
_LEFT_TO_THE_RUN = (26, 27, 167, 291)


@dataclass(frozen=True)
class Server:
    sharded: bool
    keeps_past_of_capped: bool
    """MongoDB 7.0 refuses snapshot reads of a capped collection."""
    densifies_nothing: bool
    """If no document has a value, `$densify` on MongoDB 7.0 fills fixed bounds with rows of no partition."""

    @classmethod
    def of(cls, hello: Document) -> Self:
        is_8 = hello["maxWireVersion"] >= _WIRE_VERSION_OF_8_0
        return cls(hello.get("msg") == "isdbgrid", keeps_past_of_capped=is_8, densifies_nothing=not is_8)


@asynccontextmanager
async def connect(settings: Settings, **options: Any) -> AsyncIterator[Database]:
    """Give the configured database on a client of its own. An option in the URI wins over one given here.

    It reads the SRV records, without which the client has no sessions, but waits for no server.
    """
    uri = reduced(settings.uri)
    options["serverSelectionTimeoutMS"] = round(settings.connect_timeout * 1000)
    options = {name: value for name, value in options.items() if name.lower() not in uri.options}
    try:
        client: AsyncMongoClient[Any] = AsyncMongoClient(uri.text, connect=False, **options)
    except OSError as error:
        raise ConfigError(
            f"A file that the URI names for TLS cannot be loaded: {error}.",
            "Give tlsCAFile and tlsCertificateKeyFile in PEM form, and check tlsCertificateKeyFilePassword.",
        ) from None
    except (ConfigurationError, ValueError):
        raise _malformed(uri.text) from None
    async with client:
        db = _database(client, settings)
        try:
            await client.aconnect()
        except ConfigurationError as error:
            raise ConfigError(
                f"The URI's host has no usable SRV record: {str(error).rstrip('.')}.",
                "Check the host's name, and that this machine's DNS server answers.",
            ) from None
        yield db


def _malformed(uri: str) -> ConfigError:
    """Say what is wrong with the URI. The driver can quote parts of a password, so it is asked without."""
    try:
        AsyncMongoClient(re.sub(r"^([^/]*//)?.*@", r"\1user:password@", uri), connect=False)
    except (ConfigurationError, ValueError) as without_login:
        return ConfigError(
            f"The URI is not a usable MongoDB connection string: {str(without_login).rstrip('.')}.",
            "Correct it.",
        )
    return ConfigError(
        "The URI has a user name or password that cannot be used.",
        "Percent-encode any : / ? # @ % in them, and give those that authMechanism needs.",
    )


def _database(client: AsyncMongoClient[Any], settings: Settings) -> Database:
    try:
        name = settings.database or client.get_default_database().name
        db = client.get_database(name, CODEC, ReadPreference.PRIMARY, MAJORITY, ReadConcern())
    except ConfigurationError:
        raise ConfigError(
            "No database is named.", "Pass --database, or put it in the URI after the hosts."
        ) from None
    except InvalidName as error:
        raise ConfigError(f"The database name is wrong: {error}.", "Correct it.") from None
    if name in SYSTEM_DATABASES:
        raise ConfigError(f"The database {name!r} has no change streams.", "Name your own with --database.")
    return db


async def inspect_server(db: Database) -> Server:
    try:
        hello = await resolved(db.command("hello"))
    except (ConnectionFailure, ConfigurationError, OperationFailure) as error:
        raise connection_fault(error) from None
    server = Server.of(hello)
    if not server.sharded and "setName" not in hello:
        raise standalone()
    if hello["maxWireVersion"] < _WIRE_VERSION_OF_7_0:
        raise ConfigError(
            "The server is older than MongoDB 7.0, and can misread the past of a dropped collection.",
            "Upgrade it to 7.0 or later.",
        )
    return server


def standalone() -> ConfigError:
    return ConfigError(
        "The server is a standalone mongod, which has no change streams or transactions.",
        "Start it with --replSet rs0 and run rs.initiate() once; one member is enough.",
    )


def connection_fault(error: Exception) -> ConfigError:
    if isinstance(error, OperationFailure):
        if error.code == _AUTHENTICATION_FAILED:
            return ConfigError("The server refused the user name or password.", "Check them, and authSource.")
        advice = "Try again, and run `materializer doctor` if it keeps failing."
        if fault_of(error) is Fault.UNAUTHORIZED:
            advice = (
                "The URI's login needs the readWrite role on the database, or for a reader the read role."
            )
        elif error.code == ATLAS_ERROR:
            advice = (
                "On Atlas, check the password, the user's roles, and the limits of the cluster's tier. "
                "`materializer doctor` checks the first two."
            )
        return ConfigError(f"The server refused: {message_of(error)}.", advice)
    reason = re.split(r" \(configured timeouts|, Timeout:", str(error))[0].rstrip(".")
    advice = "Check the URI, that 7.0 or later runs there, and on Atlas the IP access list."
    if "CERTIFICATE_VERIFY_FAILED" in reason:
        advice = "Put the file of the authority that signed its certificate in the URI, as tlsCAFile."
    return ConfigError(f"Cannot use the MongoDB server: {reason}.", advice)


async def check_syntax(db: Database, view: Definition) -> None:
    """Have the server parse the pipeline as written, because a plan may leave out or rewrite stages."""
    db = sibling(db, view.source_database)
    command = {"aggregate": view.source, "pipeline": [*view.pipeline], "cursor": {}}
    if view.collation:
        command["collation"] = view.collation
    try:
        await resolved(db.command({"explain": command, "verbosity": "queryPlanner"}, codec_options=CODEC))
    except OperationFailure as error:
        # The reply repeats the pipeline, so it can be too large though the pipeline is sound.
        if error.code in _LEFT_TO_THE_RUN or fault_of(error) is Fault.TOO_LARGE:
            return
        if fault_of(error) is not Fault.OF_THE_VIEW:
            raise
        cause = f"The server rejects the pipeline: {message_of(error)}."
        raise ViewError(cause, "Correct the stage that it names.", code="invalid_pipeline") from None
