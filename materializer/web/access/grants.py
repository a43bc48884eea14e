"""Which partition of a view a request may read."""

from dataclasses import dataclass
from typing import Any

from bson import Binary, ObjectId

from materializer.client.reports import unknown
from materializer.views.partition_text import parse_partition
from materializer.views.readers import ByClaim, Readers
from materializer.web.access.tokens import User
from materializer.web.feeds.logs import ITS_OWN, Location, ViewFacts, log_of
from materializer.web.responses import Refusal


@dataclass(frozen=True)
class Grant:
    partition: Any
    readers: Readers | None = None
    """What the view said when it let a user in. None for the operator."""

    @property
    def is_of_a_tenant(self) -> bool:
        return isinstance(self.readers, ByClaim)

    def location(self, view: ViewFacts) -> Location | None:
        """Find the change log to read, or raise if the view is no longer open to the request."""
        if self.readers is not None and view.readers != self.readers:
            raise unknown(view.name)
        if view.definition.get("form") == "generations":
            raise Refusal(
                409,
                "no_change_log",
                f"The view {view.name!r} has the form `generations`, which keeps no change log.",
                "Read it with materializer.ViewStorage, or give it the form `versioned`.",
            )
        record = view.record if self.readers is None or view.is_published_in(self.partition) else None
        return log_of(view.definition, record, self.partition)


def grant_for(user: User | None, view: ViewFacts, asked: str | None) -> Grant:
    """Decide what a request may read. `user` is None for the operator, and `asked` is its `?partition=`."""
    if user is None:
        return Grant(ITS_OWN if asked is None else _named_by_operator(view, asked))
    if view.readers is None:
        raise unknown(view.name)
    if view.readers == "any":
        return Grant(asked, view.readers)
    return Grant(_chosen_by_user(user, view.readers, asked), view.readers)


def _chosen_by_user(user: User, readers: ByClaim, asked: str | None) -> Any:
    claim = user.claim(readers.claim)
    try:
        allowed = [readers.partition_of(each) for each in (claim if isinstance(claim, list) else [claim])]
    except ValueError:
        allowed = []
    if not allowed:
        cause = f"The token needs the claim {readers.claim!r}: {readers.expected}, or a list of them."
        raise Refusal(403, "bad_claim", cause, "Have the application put it in the token.")
    if asked is None:
        if len(allowed) > 1:
            cause = f"The token's claim {readers.claim!r} has several values."
            raise Refusal(400, "bad_parameter", cause, "Choose one with `partition`.")
        return allowed[0]
    wanted = _converted(readers, asked)
    for partition in allowed:
        if wanted == (partition if readers.kind else str(partition)):
            return partition
    cause = f"The token's claim {readers.claim!r} does not have that partition."
    raise Refusal(403, "wrong_partition", cause, "Ask for one that it has.")


def _named_by_operator(view: ViewFacts, asked: str) -> Any:
    parsed = parse_partition(asked)
    if isinstance(view.readers, ByClaim) and view.readers.kind and not isinstance(parsed, ObjectId | Binary):
        return _converted(view.readers, asked)
    return asked if view.definition.get("partition") == asked else parsed


def _converted(readers: ByClaim, asked: str) -> Any:
    try:
        return readers.partition_of(asked)
    except ValueError:
        cause = f"`partition` cannot be {asked!r:.80}."
        raise Refusal(400, "bad_parameter", cause, f"Pass {readers.expected}.") from None
