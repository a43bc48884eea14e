"""A view document's final $merge or $out as its `target` and `key_fields`, or as its `into`."""

from typing import Any

from materializer.errors import ViewError
from materializer.pipeline.output import Output, split_output


def without_output(fields: dict[str, Any]) -> tuple[dict[str, Any], Output | None]:
    """The fields, not yet validated, with the stage's meaning in place of the stage."""
    if not isinstance(fields.get("pipeline"), list):
        return fields, None
    stages, output = split_output(fields["pipeline"])
    if output is None:
        return fields, None
    if output.only_updates:
        return {**fields, "pipeline": stages, "into": _into(output, fields.get("into", {}))}, output
    _refuse_conflicts(output, fields)
    key = {} if output.key_fields is None else {"key_fields": output.key_fields}
    return {**key, **fields, "pipeline": stages, "target": output.collection}, output


def _into(output: Output, given: Any) -> Any:
    """The view's own `into` may add `fields` and `default` to what the stage says."""
    if not isinstance(given, dict):
        return given
    for name, value in {"on": ["_id"], **output.into}.items():
        if given.get(name) is not None and value not in (given[name], [given[name]]):
            raise ViewError(
                f"`into.{name}` is {given[name]!r}, but the final $merge has {value!r}.",
                "Remove it or the stage.",
            )
    return {**given, **output.into}


def _refuse_conflicts(output: Output, fields: dict[str, Any]) -> None:
    if (target := fields.get("target", output.collection)) != output.collection:
        raise ViewError(
            f"The `target` is {target!r}, but the final {output.stage} writes to {output.collection!r}.",
            "Remove `target` or the stage.",
        )
    given = fields.get("key_fields")
    if output.on and isinstance(given, list) and set(map(str, given)) != set(map(str, output.on)):
        raise ViewError(
            f"The view's `key_fields` are {given!r}, but its final $merge is `on` {output.on!r}.",
            "Remove `key_fields` or `on`.",
        )
