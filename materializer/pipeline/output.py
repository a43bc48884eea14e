"""What a pipeline's final $merge or $out says."""

from dataclasses import dataclass
from typing import Any

from materializer.errors import ViewError

_MERGE_OPTIONS = ("into", "on", "whenMatched", "whenNotMatched", "let")
_PLACE_OPTIONS = ("db", "coll")
_WHEN_MATCHED = ("replace", "merge", "keepExisting", "fail")


@dataclass(frozen=True)
class Output:
    stage: str
    collection: str
    database: str | None
    on: list[Any] | None = None
    keeps_other_fields: bool = False
    """Whether the stage left alone those fields of a matched document that the result lacks."""
    only_updates: bool = False
    """Whether it also discarded the results that matched no document, which is what `into` does."""

    @property
    def into(self) -> dict[str, Any]:
        """The view's field that means the same, for a stage that only updates."""
        return {"collection": self.collection, **({} if self.on is None else {"on": self.on})}

    @property
    def key_fields(self) -> list[Any] | None:
        """None where the rows' own `_id` is the key."""
        return None if self.on == ["_id"] else self.on


def split_output(stages: list[Any]) -> tuple[list[Any], Output | None]:
    """Give the stages before a final $merge or $out, which need not be valid, and what that stage says.

    A stage that means anything other than "replace the rows" or "update these fields" is refused.
    """
    if not _ends_in_output(stages):
        return stages, None
    *rest, last = stages
    if _ends_in_output(rest):
        raise ViewError("The pipeline ends in two stages that write.", "Keep one $merge or $out.")
    if "$out" in last:
        return rest, Output("$out", *_place("$out", last["$out"]))
    options = last["$merge"]
    return rest, _merge(options if isinstance(options, dict) else {"into": options})


def other_database(database: str | None) -> ViewError:
    """The refusal of a stage that only updates, and does so in a database that its pipeline does not read."""
    return ViewError(
        f"The final $merge updates documents in the database {database!r}, and `into` keeps fields only in "
        "the one that the pipeline reads.",
        "Remove `db` from the stage if both are the same.",
        code="refused",
    )


def _ends_in_output(stages: list[Any]) -> bool:
    return bool(stages) and isinstance(stages[-1], dict) and list(stages[-1]) in (["$merge"], ["$out"])


def _merge(options: dict[str, Any]) -> Output:
    _refuse_unknown("$merge", options, _MERGE_OPTIONS)
    place = _place("$merge", options.get("into"))
    when_matched = options.get("whenMatched", "merge")
    only_updates = (when_matched, options.get("whenNotMatched")) == ("merge", "discard")
    if not only_updates:
        _refuse_unless_replacing(when_matched, options.get("whenNotMatched", "insert"))
    on = options.get("on")
    if "on" in options and not isinstance(on, list):
        on = [on]
    return Output("$merge", *place, on, when_matched == "merge", only_updates)


def _refuse_unless_replacing(when_matched: Any, when_not_matched: Any) -> None:
    if isinstance(when_matched, list):
        raise ViewError(
            "The final $merge has a whenMatched pipeline, and a view can only replace its rows.",
            'Make the pipeline give each whole row, and write whenMatched: "replace". If the job adds each '
            "batch to a running total, remove the $match that picks the batch.",
            code="refused",
        )
    if when_matched not in _WHEN_MATCHED:
        raise ViewError("The whenMatched of $merge is not valid.", "Correct it or remove it.")
    if when_matched not in ("replace", "merge"):
        raise ViewError(
            f"The final $merge has whenMatched {when_matched!r}, and a view replaces its rows.",
            'If that is what you want, write whenMatched: "replace".',
            code="refused",
        )
    if when_not_matched != "insert":
        raise ViewError(
            f"The final $merge has whenNotMatched {when_not_matched!r}, and a view holds every row.",
            'To keep fields on existing documents, write whenMatched: "merge", whenNotMatched: "discard". '
            "Otherwise remove the option, and leave out unwanted rows with $match.",
            code="refused",
        )


def _place(stage: str, target: Any) -> tuple[str, str | None]:
    """The collection that a stage writes to, and the database if it names one."""
    database = None
    if isinstance(target, dict):
        _refuse_unknown(stage, target, _PLACE_OPTIONS)
        target, database = target.get("coll"), target.get("db")
    if not isinstance(target, str):
        raise ViewError(f"The final {stage} names no collection.", "Name one, or remove the stage.")
    if not isinstance(database, str | None):
        raise ViewError(f"The `db` of the final {stage} is not a name.", "Correct it or remove it.")
    return target, database


def _refuse_unknown(stage: str, options: dict[str, Any], known: tuple[str, ...]) -> None:
    for option in options:
        if option not in known:
            raise ViewError(f"A view does not support {option!r} of {stage}.", "Correct it or remove it.")
