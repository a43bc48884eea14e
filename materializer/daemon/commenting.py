"""A database whose commands all carry one comment, by which the server's slow log names a view."""

from functools import partial
from typing import Any

_COMMANDS = frozenset(
    """aggregate aggregate_raw_batches bulk_write command count_documents create_indexes cursor_command
    delete_many delete_one distinct drop drop_index estimated_document_count find find_one find_one_and_update
    find_raw_batches insert_many insert_one list_collection_names list_indexes replace_one update_many
    update_one""".split()
)


class Commenting:
    """Wraps a database of the driver, along with the client and the collections reached through it."""

    def __init__(self, handle: Any, comment: str) -> None:
        self._handle, self._comment = handle, comment

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._handle, name)
        if name in _COMMANDS:
            return partial(found, comment=self._comment)
        return Commenting(found, self._comment) if name in ("client", "admin") else found

    def __getitem__(self, name: str) -> "Commenting":
        return Commenting(self._handle[name], self._comment)

    def get_database(self, *args: Any, **options: Any) -> "Commenting":
        return Commenting(self._handle.get_database(*args, **options), self._comment)

    def get_collection(self, *args: Any, **options: Any) -> "Commenting":
        return Commenting(self._handle.get_collection(*args, **options), self._comment)

    def with_options(self, *args: Any, **options: Any) -> "Commenting":
        return Commenting(self._handle.with_options(*args, **options), self._comment)
