"""A view's document as it is stored, valid or not: its name, its digest and its definition."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Self

import bson

from materializer.errors import ViewError
from materializer.views.definition import Definition, spelled_out
from storage import default_row_key
from storage.values.keys import canonical

_MAX_BYTES = 12_000_000


@dataclass(frozen=True)
class Declared:
    """A document of `materializer.views`, which may not be a valid definition."""

    id: Any
    digest: str
    queue: str | None
    together: str | None
    target: str
    partition: Any
    definition: Definition | ViewError

    @classmethod
    def of(cls, document: Mapping[str, Any]) -> Self:
        definition: Definition | ViewError
        fields = document
        try:
            refuse_if_too_large(document)
            fields, output = spelled_out(document)
            definition = Definition.checked(fields, output)
        except ViewError as error:
            definition = error
            if error.code == "cycle":  # the other readers of that collection do not depend on this view
                fields = document
        queue, together = document.get("queue"), document.get("together")
        target = fields.get("target") or document["_id"]
        return cls(
            id=document["_id"],
            digest=digest_of(document),
            queue=queue if isinstance(queue, str) else None,
            together=together if isinstance(together, str) and together else None,
            target=str(target),
            partition=canonical(document.get("partition")),
            definition=definition,
        )

    @property
    def name(self) -> str:
        return name_of_id(self.id)


def name_of_id(view_id: Any) -> str:
    """Give a view a name to be reported under, even if its `_id` is not a string, which is an error."""
    return view_id if isinstance(view_id, str) else f"<{default_row_key(view_id)}>"


def digest_of(document: Mapping[str, Any]) -> str:
    return blake2b(bson.encode(document), digest_size=12).hexdigest()


def refuse_if_too_large(document: Mapping[str, Any]) -> None:
    """A command has to hold the pipeline and the keys or documents of a step, all within 16 MB."""
    if (size := len(bson.encode(document))) > _MAX_BYTES:
        raise ViewError(
            f"The view's definition has {size:,} bytes, and at most {_MAX_BYTES:,} are allowed.",
            "Put long lists of values in a collection, and join it with $lookup.",
        )
