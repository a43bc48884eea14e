"""How far a change stream has read the oplog, which only its resume token tells while no event comes."""

from collections.abc import Mapping
from typing import Any

from bson import Timestamp

from storage.reading.stream import just_before

_TIMESTAMP = "82"


def read_through(token: Mapping[str, Any], *, sharded: bool) -> Timestamp:
    """The time up to which a stream has given every event, by the token of a reply that had none.

    A token's text starts with the time of the last oplog entry that was read. Another shard may yet give an
    event of that very time.

    >>> read_through({"_data": "826955F2C0000000022B0429296E1404"}, sharded=False)
    Timestamp(1767240384, 2)
    """
    text = token["_data"]
    if not text.startswith(_TIMESTAMP):
        raise ValueError(f"The server's resume token {text!r} does not start with a time.")
    time = Timestamp(int(text[2:10], 16), int(text[10:18], 16))
    return just_before(time) if sharded else time
