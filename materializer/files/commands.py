"""The mongosh calls that define views."""

from typing import Any

from materializer.files.draft import Draft, document_drafts
from materializer.files.output_stage import pipeline_draft
from materializer.literals import Command, Literal, Place

_PRINTING = ("toArray", "pretty")
# These say how one call ran, not what it gave.
_RUN_OPTIONS = {
    "allowDiskUse",
    "batchSize",
    "bypassDocumentValidation",
    "comment",
    "cursor",
    "hint",
    "maxTimeMS",
    "readConcern",
    "readPreference",
    "writeConcern",
}


def named_database(command: Command) -> str | None:
    match command.steps:
        case ["use", [str(database)]] | ["db", "getSiblingDB", [str(database)], *_]:
            return database
    return None


def command_drafts(command: Command) -> list[Draft]:
    place = command.place
    match _single_call(command):
        case "use", [str()]:
            return []
        case "db", _ if named_database(command):
            return []
        case "db.createView", [str(name), str(source), list(stages), *options]:
            return [_standard_view(name, source, stages, options, place)]
        case "db.createCollection", [str(name), {"viewOn": str(source), "pipeline": list(stages), **others}]:
            return [_standard_view(name, source, stages, [others], place)]
        case "db.materializer.views.insertOne", [dict(document), *_]:
            return document_drafts(Literal(document, place))
        case "db.materializer.views.insertMany", [list(documents), *_]:
            return document_drafts(Literal(documents, place))
        case method, arguments if source := _aggregated_collection(method):
            return [_aggregate(source, arguments, place)]
    raise place.refuse(
        "This call does not define a view, and JavaScript is never run.",
        "Use db.SOURCE.aggregate([...]), db.createView(NAME, SOURCE, [...]) or "
        "db.materializer.views.insertOne({...}), with nothing chained after it.",
    )


def _single_call(command: Command) -> tuple[str, list[Any]] | None:
    """The dotted name and the arguments, however the database and the collection are spelled."""
    names: list[str] = []
    steps = list(command.steps)
    while steps:
        match steps:
            case ["getSiblingDB", [str()], *rest]:
                steps = rest
            case ["getCollection", [str(name)], *rest] | [str(name), *rest]:
                names.append(name)
                steps = rest
            case [list(arguments)]:
                return ".".join(names), arguments
            case [list(arguments), method, []] if method in _PRINTING:
                return ".".join(names), arguments
            case _:
                return None
    return ("db", []) if names == ["db"] else None


def _aggregated_collection(method: str) -> str:
    match method.split("."):
        case ["db", *collection, "aggregate"]:
            return ".".join(collection)
    return ""


def _aggregate(source: str, arguments: list[Any], place: Place) -> Draft:
    match arguments:
        case [list(stages), *options]:
            pass
        case _:
            # mongosh also takes the stages as separate arguments.
            stages, options = arguments, []
    draft = pipeline_draft(stages, place)
    draft.fields["source"] = source
    _take_options(draft, options)
    return draft


def _standard_view(name: str, source: str, stages: list[Any], options: list[Any], place: Place) -> Draft:
    draft = Draft({"_id": name, "source": source, "pipeline": stages}, place)
    draft.notes.append(
        f"The rows are stored in a collection: if a standard view named {name!r} exists, drop it first."
    )
    _take_options(draft, options)
    if "collation" not in draft.fields:
        draft.notes.append("A standard view ignores its source's default collation; this view uses it.")
    return draft


def _take_options(draft: Draft, arguments: list[Any]) -> None:
    if len(arguments) > 1 or not all(isinstance(options, dict) for options in arguments):
        raise draft.place.refuse("Only a document of options may follow the pipeline.", "Remove the rest.")
    for option, value in arguments[0].items() if arguments else ():
        if option == "collation":
            draft.fields["collation"] = value
        elif option in _RUN_OPTIONS:
            draft.notes.append(f"The option {option} is not carried over; it does not change the rows.")
        elif option == "let":
            raise draft.place.refuse("A view has no `let`.", "Write the values into the pipeline.")
        else:
            raise draft.place.refuse(f"A view has nothing for the option {option!r}.", "Remove it.")
