"""What a view's pipeline or target cannot take."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from bson import json_util

from storage.server.driver import Document


@dataclass(frozen=True)
class Failure:
    """A document, group or row that makes the pipeline fail or that the target refuses, with the cause.

    One of the kind `late` is a document that came for frozen rows or, with no `collection`, several.
    One of the kind `into` is a document of the application that refuses the view's fields.
    """

    kind: Literal["document", "group", "window", "row", "late", "into"]
    collection: str | None
    """Where a document is, or the target of a row."""
    key: Any
    """A document's `_id`, a group's key, the value that a window is partitioned by, or a row's key."""
    cause: str
    partition: Any = None
    """Its partition, if the view has `partition_by`."""

    @property
    def subject(self) -> str:
        """What fails, in words such as `the document of 'orders' with _id 17`."""
        key = json_util.dumps(self.key, json_options=json_util.RELAXED_JSON_OPTIONS, ensure_ascii=False)[:300]
        if self.kind == "late" and self.collection is None:
            return "late documents"
        if self.kind not in ("document", "late", "into"):
            return f"the {self.kind} with the key {key}"
        return f"the document{f' of {self.collection!r}' if self.collection else ''} with _id {key}"

    def document(self) -> Document:
        return dict(vars(self))

    @classmethod
    def of(cls, document: Document) -> Self:
        return cls(**document)
