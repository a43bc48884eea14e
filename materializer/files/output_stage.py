"""A pipeline's final $merge or $out as a view's name and key, and how the view differs from it."""

from collections.abc import Iterator
from typing import Any

from materializer.errors import ViewError
from materializer.files.draft import ParsedView
from materializer.literals import Place
from materializer.pipeline.output import Output, other_database, split_output


def pipeline_draft(stages: list[Any], place: Place) -> ParsedView:
    try:
        stages, output = split_output(stages)
    except ViewError as error:
        raise place.refuse(error.cause, error.next_step) from None
    draft = ParsedView({"pipeline": stages}, place, from_pipeline=True)
    if output is not None and output.only_updates:
        draft.fields["into"], draft.output_database = output.into, output.database
        draft.notes += [
            f"The final $merge became `into`, which keeps the fields on {output.collection!r}. "
            "Stop the job that ran it.",
            "$merge left a document with no result alone; the view unsets its fields, or gives "
            "it `into.default`.",
        ]
    elif output is not None:
        draft.fields["_id"], draft.output_database = output.collection, output.database
        if output.key_fields is not None:
            draft.fields["key_fields"] = output.key_fields
        draft.notes += _differences(output)
    return draft


def settle_databases(draft: ParsedView) -> None:
    """Make a job that reads one database and writes to another a view of the second."""
    if draft.output_database in (None, draft.database):
        return
    if "into" in draft.fields and draft.database is not None:
        refusal = other_database(draft.output_database)
        raise draft.place.refuse(refusal.cause, refusal.next_step)
    if draft.database is None:
        raise draft.place.refuse(
            f"The final stage writes to the database {draft.output_database!r}, and the file does not say "
            "which one the pipeline reads.",
            'Name it in a script, with use("NAME"). If both are the same, remove `db` from the stage.',
        )
    draft.fields["source_database"], draft.database = draft.database, draft.output_database
    draft.notes.append(
        f"The database {draft.fields['source_database']!r} became the view's `source_database`."
    )


def _differences(output: Output) -> Iterator[str]:
    yield (
        f"The final {output.stage} became the view {output.collection!r}, whose rows also carry _key, _seq "
        "and _ord. Stop the job that ran it."
    )
    if output.stage == "$out":
        yield "$out replaced the whole collection; a view writes only the rows that differ."
        return
    yield "$merge never removed a document; a view removes the rows that leave the result."
    if output.keeps_other_fields:
        yield (
            "$merge kept other fields of a matched document; a view replaces the whole row, so it needs a "
            "collection to which nothing else writes. To keep fields on an application's documents, add "
            'whenNotMatched: "discard", which means `into`.'
        )
