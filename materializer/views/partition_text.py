"""A partition as people type it, in an argument or a URL."""

from contextlib import suppress
from typing import Any

import bson
from bson import json_util
from bson.errors import BSONError

from storage import StorageError
from storage.log import checked_partition


def parse_partition(text: str) -> Any:
    """Read a partition's value as Extended JSON, or else take the text itself as the value."""
    with suppress(ValueError, TypeError, ArithmeticError, RecursionError, BSONError, StorageError):
        if (partition := checked_partition(json_util.loads(text))) is not None:
            bson.encode({"partition": partition})
            return partition
    return text


def partition_text(partition: Any) -> str:
    """The text that `parse_partition` reads as this value."""
    if isinstance(partition, str) and parse_partition(partition) == partition:
        return partition
    return json_util.dumps(partition, json_options=json_util.RELAXED_JSON_OPTIONS, ensure_ascii=False)
