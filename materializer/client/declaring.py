"""The document and the write that declare a view."""

from collections.abc import Mapping
from typing import Any

import bson
from bson.errors import BSONError

from materializer.errors import ViewError
from storage.server.driver import CODEC, Database, Document
from storage.values.keys import canonical


def as_stored(db: Database, definition: Mapping[str, Any]) -> Document:
    """Return the definition as the daemon will read it, after encoding it with the caller's codec."""
    if not isinstance(definition, Mapping):
        raise ViewError("A view is a document with _id, source and pipeline.", "Pass one.")
    fields = dict(definition)
    if "partition" in fields:
        fields["partition"] = canonical(fields["partition"])
    try:
        return bson.decode(bson.encode(fields, codec_options=db.codec_options), CODEC)
    except (BSONError, ValueError, OverflowError, RecursionError) as error:
        raise ViewError(
            f"The view cannot be stored: {error!s:.300}.", "Use only values that BSON has."
        ) from None


def replacement_by(document: Document) -> list[Document]:
    """The update that stores a definition and keeps an omitted `paused`. An equal one gives no event."""
    kept = {} if "paused" in document else {"paused": "$paused"}
    return [{"$replaceWith": {"$mergeObjects": [{"$literal": document}, kept]}}]
