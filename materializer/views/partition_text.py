"""A partition as people type it, in an argument or a URL."""

import re
from contextlib import suppress
from typing import Any

import bson
from bson import Binary, json_util
from bson.binary import UUID_SUBTYPE
from bson.errors import BSONError

from materializer.errors import ViewError
from materializer.literals import parse_pipeline
from storage import StorageError
from storage.log import checked_partition

_CALL = re.compile(r"""(ObjectId|UUID|Decimal128|NumberDecimal|NumberLong|Long)\(["']?[\w.+-]+["']?\)""")


def parse_partition(text: str) -> Any:
    """Read a partition's value as Extended JSON or as mongosh spells it, or else take the text itself."""
    with suppress(ValueError, TypeError, ArithmeticError, RecursionError, BSONError, StorageError, ViewError):
        value = parse_pipeline(f"[{text}]")[0] if _CALL.fullmatch(text) else json_util.loads(text)
        if (partition := checked_partition(value)) is not None:
            bson.encode({"partition": partition})
            return partition
    return text


def partition_text(partition: Any) -> str:
    """The text that `parse_partition` reads as this value."""
    if isinstance(partition, str) and parse_partition(partition) == partition:
        return partition
    return json_util.dumps(partition, json_options=json_util.RELAXED_JSON_OPTIONS, ensure_ascii=False)


def spelled_partition(partition: Any) -> str:
    """Write a partition for a message. Python itself would show a UUID as its bytes."""
    is_uuid = isinstance(partition, Binary) and partition.subtype == UUID_SUBTYPE
    return f"UUID('{partition.as_uuid()}')" if is_uuid else f"{partition!r:.60}"
