"""One document of the table `groups`, which keeps what adds up: a group's count, sums and sets.

`row` is the group as `$group` gives it, with those accumulators. `sums` has the exact state of each term:

    {"id": {"k": "ann"}, "row": {"_id": "ann", "total": 65}, "count": 3, "sums": [{"int": 2, "whole": 65}]}

It is left out while the row tells it, because every document adds an int to each `$sum`. While a group's
documents encode its key in several ways, such as 5 and 5.0, `encodings` has a tally of them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from materializer.operators.base.operator import Entry, documents_in
from materializer.operators.base.tally import Tally
from materializer.operators.group.distinct import Distinct
from materializer.operators.group.exact_sum import ExactSum
from materializer.operators.group.sums import Constant, Total, stored_sum, term_name
from storage.server.driver import Document
from storage.values import raw
from storage.values.raw import Encoded, Wrapped

_EMPTY = raw.nested({})


@dataclass(frozen=True)
class Adding:
    """The accumulators of a `$group` that add up, and how many different terms they have."""

    accumulators: Sequence[Constant | Total | Distinct]
    terms: int

    @cached_property
    def sums_in_row(self) -> list[bytes] | None:
        """The row's fields that have the sums, one for each term. None if a term has only an average."""
        fields = {each.slot: each.field.encode() for each in self.accumulators if type(each) is Total}
        return [fields[slot] for slot in range(self.terms)] if len(fields) == self.terms else None

    def sums_on_the_server(self) -> Any:
        """An expression for `sums`, from the fields of `integer_accumulators`."""
        slots = range(self.terms)
        sums = list(map(stored_sum, slots))
        are_ints = {"$and": [{"$eq": [f"$int{slot}", "$count"]} for slot in slots]}
        return sums if self.sums_in_row is None else {"$cond": [are_ints, "$$REMOVE", sums]}


class Group:
    """A group while it is being adjusted."""

    __slots__ = ("_adding", "_encodings", "_id", "_moves", "_sums", "row")

    def __init__(self, adding: Adding, stored: Entry | None = None, sums: Document | None = None) -> None:
        """`sums` is that field of the stored group, as `decoded` gives it."""
        self._adding, self._id = adding, stored[b"id"] if stored else None
        self._moves: dict[Wrapped, int] = {}
        self.row = raw.fields(raw.inner(stored[b"row"])) if stored else {}
        if stored is None:
            self._encodings: Tally[Wrapped] = Tally({})
            self._sums = [ExactSum({}) for _ in range(adding.terms)]
            return
        count, several = raw.integer(stored[b"count"]), stored.get(b"encodings")
        self._encodings = Tally.of(several) if several else Tally({raw.wrap(self.row[b"_id"]): count})
        if sums:
            self._sums = list(map(ExactSum, sums.values()))
        else:
            wholes = [raw.integer(self.row[field]) for field in adding.sums_in_row or ()]
            self._sums = [ExactSum({"int": count, "whole": whole}) for whole in wholes]

    def add(self, entry: Entry, terms: Document, sign: int) -> None:
        """Add a member with its decoded `terms`, or a part. The sign -1 takes it away."""
        key = raw.inner_wrapped(entry[b"group"])
        self._moves[key] = self._moves.get(key, 0) + sign * documents_in(entry)
        if b"sums" in entry:
            for total, part in zip(self._sums, raw.decoded(entry[b"sums"]), strict=True):
                total.add_integers(part["int"], part["long"], part["whole"], sign)
                total.add(part["others"], sign)
        elif terms:
            for slot, total in enumerate(self._sums):
                total.add([terms.get(term_name(slot))], sign)

    def document(self) -> Encoded | None:
        """None once the group has no document."""
        encodings, sums = self._encodings.plus(self._moves), self._sums
        if not encodings.counts:
            return None
        count, key = sum(encodings.counts.values()), encodings.first
        row = {b"_id": raw.unwrap(key)}
        for each in self._adding.accumulators:
            name = each.field.encode()
            row[name] = self.row[name] if isinstance(each, Distinct) else raw.tagged(each.value(count, sums))
        fields = {b"id": self._id or raw.embedded(key), b"row": raw.nested(row), b"count": raw.tagged(count)}
        if self._adding.sums_in_row is None or not all(total.is_of_ints(count) for total in sums):
            fields[b"sums"] = raw.tagged([total.stored() for total in sums])
        if len(encodings.counts) > 1:
            fields[b"encodings"] = encodings.tagged()
        return raw.document(fields)


def decoded(documents: Iterable[Entry], name: bytes) -> list[Document]:
    """The document or array that each has in a field. Together they take a fraction of the time."""
    return raw.all_loosely([raw.inner(each.get(name, _EMPTY)) for each in documents])
