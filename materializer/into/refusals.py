"""The documents that refuse their values, and what `on_error` makes of them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

from bson import Timestamp

from materializer.errors import ViewError
from materializer.into.matching import Held
from materializer.into.record import Record, Refusal
from materializer.views.definition import Definition
from storage.values.raw import Wrapped

_MOST_SKIPPED, _LONGEST_CAUSE = 10_000, 300
"""These keep the record far below the size limit of a document."""


class Refusals:
    """Keeps the list of such documents in a view's record."""

    def __init__(self, view: Definition, record: Record) -> None:
        self._record, self._refused, self._skips = record, record.refused, view.on_error == "skip"
        self._limit = min(view.max_skipped, _MOST_SKIPPED) if self._skips or view.partition_by else 0
        self._are_due = self._is_trying = False
        self.tried: Timestamp | None = None
        """The cut at which they were last tried again."""

    @property
    def are_due(self) -> bool:
        """Whether they should be tried again, or are being tried, because their cause may be gone."""
        return bool(self._refused) and (self._are_due or self._is_trying)

    def make_due(self) -> None:
        self._are_due = bool(self._refused)

    @property
    def stop_the_view(self) -> bool:
        return len(self._refused) > self._limit

    @property
    def stopped_tenants(self) -> set[str]:
        return set() if self._skips else {each.tenant for each in self._refused.values()} - {""}

    @property
    def skipped(self) -> int:
        """A document of no tenant has none to stop, so it is left out under `partition_by`."""
        if self.stop_the_view and not self._skips:
            return 0
        return sum(self._skips or not each.tenant for each in self._refused.values())

    @property
    def error(self) -> ViewError | None:
        if not self.stop_the_view:
            return None
        first = self._record.failure(next(iter(self._refused)))
        cause = f"The fields cannot be written to {first.subject}: {first.cause}."
        fix = (
            "Correct the document, its collection's rules or the pipeline; the view then recovers by itself."
        )
        if self._skips or self._limit:
            return ViewError(
                f"More than {self._limit:,} documents refuse. {cause}", fix, code="too_many_skipped"
            )
        return ViewError(
            cause, f"{fix} With `on_error: skip` it leaves out what fails.", code="pipeline_failed"
        )

    @contextmanager
    def trying_again(self) -> Iterator[set[Wrapped]]:
        """Give their ids. They stay due if the block fails."""
        self._are_due, self._is_trying = False, True
        try:
            yield set(self._refused)
        except BaseException:
            self._are_due = True
            raise
        finally:
            self._is_trying = False

    def among(self, ids: Iterable[Wrapped]) -> set[Wrapped]:
        return self._refused.keys() & ids if self._refused else set()

    def note(self, documents: Iterable[Held], causes: Mapping[Wrapped, str]) -> None:
        """List those of the documents that have a cause."""
        found = {
            each.id: Refusal(each.tenant, causes[each.id][:_LONGEST_CAUSE])
            for each in (documents if causes else ())
            if each.id in causes
        }
        self._record.edition += not found.items() <= self._refused.items()
        self._refused |= found

    def forget(self, ids: Collection[Wrapped]) -> None:
        for id_ in ids:
            self._refused.pop(id_, None)
        self._record.edition += bool(ids)
