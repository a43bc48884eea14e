"""A view's definition, checked."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    StrictBool,
    StrictStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from materializer.databases import SYSTEM_DATABASES
from materializer.durations import Duration, Period
from materializer.errors import ViewError
from materializer.literals import parse_pipeline
from materializer.pipeline.analysis.identity import identify
from materializer.pipeline.analysis.stamps import suggested_stamp
from materializer.pipeline.guard import guard, guard_collection
from materializer.pipeline.output import Output, other_database
from materializer.pipeline.stages import collections_in, name_of, path_of
from materializer.validation import NOT_A_FLAG, problem_of
from materializer.views.output_fields import without_output
from materializer.views.readers import Readers, check_readers, parse_readers
from storage import StorageError
from storage.log import checked_partition, checked_partition_field, tombstones_of
from storage.values.form import BOOKKEEPING, DEFAULT_PARTITION_FIELD

_MAX_DATABASE_BYTES = 63
_MIGRATING = ("$set", "$addFields", "$unset", "$project", "$replaceWith", "$replaceRoot")

Text = Annotated[StrictStr, Field(min_length=1)]
Count = Annotated[int, Field(ge=0), NOT_A_FLAG]


class Index(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    keys: Annotated[dict[Text, Literal[1, -1, "2dsphere", "hashed", "text"]], Field(min_length=1)]
    unique: StrictBool = False


class Freeze(BaseModel):
    """A row whose date in `field` is older than `after` is final."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    field: Text
    after: Period
    migrate: list[Any] | None = Field(default=None, exclude=True)
    """Stages that give the rows of an earlier definition the fields of this one. They run once."""

    def __eq__(self, other: object) -> bool:
        """Whether both freeze the same rows, which `migrate` has no part in."""
        return isinstance(other, Freeze) and self.model_dump() == other.model_dump()

    def __hash__(self) -> int:
        return hash((self.field, self.after))

    @field_validator("migrate", mode="before", json_schema_input_type=list[Any] | str | None)
    @classmethod
    def _migrate(cls, stages: Any) -> Any:
        if stages is None:
            return None
        try:
            stages = parse_pipeline(stages) if isinstance(stages, str) else stages
            guard(stages)
        except ViewError as error:
            raise ViewError(f"In `freeze.migrate`: {error.cause}", error.next_step, code=error.code) from None
        for name in map(name_of, stages):
            if name not in _MIGRATING:
                raise ValueError(
                    f"{name} does not make one row of one row alone; use {', '.join(_MIGRATING)}"
                )
        return stages

    @field_validator("field")
    @classmethod
    def _field(cls, path: str) -> str:
        return _checked_path(path)


class Into(BaseModel):
    """The application's collection on whose documents a view keeps the fields of its rows."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    collection: Text
    on: Annotated[list[Text], Field(min_length=1)] = ["_id"]
    """The fields in which a document has the same values as its row."""
    fields: Annotated[list[Text], Field(min_length=1)] | None = None
    """The fields that the view owns. By default, those that the pipeline gives."""
    default: dict[str, Any] = {}
    """The values for a document that has no row."""

    @field_validator("on", mode="before", json_schema_input_type=list[Text] | Text | None)
    @classmethod
    def _one_or_several(cls, paths: Any) -> Any:
        return ["_id"] if paths is None else [paths] if isinstance(paths, str) else paths

    @field_validator("default", mode="before", json_schema_input_type=dict[str, Any] | None)
    @classmethod
    def _default(cls, values: Any) -> Any:
        return {} if values is None else values

    @field_validator("on", "fields")
    @classmethod
    def _paths(cls, paths: list[str] | None) -> list[str] | None:
        return paths and list(dict.fromkeys(map(_checked_path, paths)))


class Definition(BaseModel):
    """A view's checked fields. Where a field is None, the daemon's setting applies."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    name: Text = Field(alias="_id")
    source: Text
    source_database: Text | None = None
    """The database of the pipeline's collections, if it is not the daemon's own."""
    pipeline: list[Any]
    target: Text = Field(default_factory=lambda fields: fields.get("name", ""))
    key_fields: Annotated[list[Text], Field(min_length=1)] | None = None
    form: Literal["versioned", "generations"] = "versioned"
    partition: Any = None
    partition_field: Text | None = None
    partition_by: Text | None = None
    """The view keeps a separate result for each value of this field."""
    stamp: Text | None = None
    """The field in which each row gets the time at which it last changed. It is left out of comparing."""
    unpartitioned: list[Text] = []
    indexes: list[Index] = []
    collation: dict[str, Any] | None = None
    mode: Literal["auto", "rerun", "incremental"] = "auto"
    old_values: Literal["auto", "stored"] = "auto"
    on_error: Literal["stop", "skip"] = "stop"
    max_skipped: Annotated[Count, Field(le=100_000)] = 1000
    freeze: Freeze | None = None
    debounce: Duration = 0.0
    max_delay: Duration = 1.0
    min_interval: Duration | None = None
    refresh_every: Period | None = None
    lookback: Period | None = None
    """How late the data of a time series source can come, and so how far back each periodic run reads."""
    timeout: Period | None = None
    max_rows: Annotated[int, Field(gt=0), NOT_A_FLAG] | None = None
    max_tombstones: Count | None = None
    tombstone_ttl: Period | None = None
    queue: Text | None = None
    together: Text | None = None
    """Views with the same name here commit in one transaction."""
    paused: StrictBool = False
    overwrite_target: StrictBool = False
    readers: Readers | None = None
    """The users whose tokens open the view over HTTP."""
    into: Into | None = None
    """Also keep each row's fields on the application's documents that match it."""
    _output_database: str | None = PrivateAttr(None)

    @classmethod
    def parse(cls, document: Mapping[str, Any]) -> Self:
        return cls.checked(*spelled_out(document))

    @classmethod
    def checked(cls, fields: dict[str, Any], output: Output | None) -> Self:
        """The definition for what `spelled_out` gives."""
        try:
            definition = cls.model_validate(fields)
        except ValidationError as error:
            raise _explained(error) from None
        except StorageError as error:
            raise ViewError(str(error)) from None
        definition._refuse_mixed_partitions()
        guard_collection(definition.source, "The source")
        guard_collection(definition.target, "The target")
        if definition.target.endswith(tombstones_of("")):
            raise ViewError(
                f"The target {definition.target!r} has the name of a target's tombstones.", "Rename it."
            )
        guard(definition.pipeline)
        definition._output_database = output.database if output and not output.only_updates else None
        names = {definition.source, *collections_in(definition.pipeline)}
        if output and output.database and not definition.source_database:
            raise ViewError(
                f"The final {output.stage} names the database {output.database!r}, but the view does not say "
                "which one it reads.",
                "Set `source_database`, or remove `db` from the stage if both are the same.",
                code="refused",
            )
        if output and output.only_updates and output.database not in (None, definition.source_database):
            raise other_database(output.database)
        if definition.into:
            definition = definition._keyed_for(definition.into)
        if output and not (output.only_updates or definition.source_database) and definition.target in names:
            raise ViewError(
                f"The view would read its own rows: its final {output.stage} writes to "
                f"{definition.target!r}, which it reads.",
                "Write to another collection.",
                code="cycle",
            )
        return definition

    @property
    def warnings(self) -> tuple[str, ...]:
        """What is valid, but unlikely to be what the author meant."""
        field = suggested_stamp(self.pipeline)
        if field is None or self.stamp not in (None, field):
            return ()
        if _unfit_as_stamp(field, self.key_fields, self.partition_field):
            return ()
        return (
            f"The pipeline sets {field!r} to $$NOW, so every row changes all the time. Remove it from the "
            f'pipeline and set `stamp: "{field}"`, which gives each row the time at which it last changed.',
        )

    def check_declared_in(self, database: str) -> None:
        """Refuse a final $merge or $out that writes to another database than the view's own."""
        if self._output_database not in (None, database):
            raise ViewError(
                f"The last stage names the database {self._output_database!r}, and a view "
                f"writes only to the one that it is declared in, {database!r}.",
                "Declare the view there, or remove `db` from the stage.",
                code="refused",
            )

    def _keyed_for(self, into: Into) -> Self:
        """Give the view with its rows identified by `into.on`, so that no document can have two."""
        guard_collection(into.collection, "The collection of `into`")
        if into.collection in (self.target, tombstones_of(self.target)) and not self.source_database:
            raise ViewError(
                f"The view's rows would be in {into.collection!r}, which `into` names as the application's.",
                "Give the view another name or `target`.",
            )
        if self.form == "generations":
            raise ViewError(
                "`into` needs the form 'versioned', whose rows have an `as_of`.", "Remove `form`."
            )
        if into.collection in self.unpartitioned:
            raise ViewError(
                f"All tenants share {into.collection!r}, so `into` cannot keep one tenant's values there.",
                "Remove it from `unpartitioned`, or use a view with no partitions.",
            )
        if self.key_fields and set(self.key_fields) != set(into.on):
            raise ViewError(
                f"The view's `key_fields` are {self.key_fields!r}, but `into` is `on` {into.on!r}.",
                "Remove `key_fields`, or name the same fields in `into.on`.",
            )
        identity, _ = identify(self.pipeline, None, by_content=False)
        if self.key_fields or (into.on == ["_id"] and identity.kind == "own" and not identity.repeats):
            return self
        return self.model_copy(update={"key_fields": into.on})

    def _refuse_mixed_partitions(self) -> None:
        if self.partition is not None or self.partition_by is not None:
            return
        if self.partition_field or self.unpartitioned:
            field = "partition_field" if self.partition_field else "unpartitioned"
            raise ViewError(
                f"The view has `{field}` but neither `partition` nor `partition_by`, so it would read the "
                "documents of all partitions together.",
                "Set `partition_by` for a result for each partition, or `partition` for that of one. "
                f"Remove `{field}` only if you want one result over them all.",
            )

    @field_validator("source_database")
    @classmethod
    def _source_database(cls, name: str) -> str:
        if name in SYSTEM_DATABASES:
            raise ValueError(f"{name!r} has no change streams; name a database of your own")
        if set(name) & set('/\\. "$\0') or len(name.encode()) > _MAX_DATABASE_BYTES:
            raise ValueError(f"{name!r:.80} is not the name of a database")
        return name

    @field_validator("partition")
    @classmethod
    def _partition(cls, value: Any) -> Any:
        return checked_partition(value)

    @field_validator("partition_field")
    @classmethod
    def _partition_field(cls, value: str) -> str:
        return checked_partition_field(value)

    @field_validator("partition_by")
    @classmethod
    def _partition_by(cls, name: str, info: ValidationInfo) -> str:
        if info.data.get("partition") is not None:
            raise ValueError("keeps every partition, and `partition` only one; remove one of the two")
        if info.data.get("partition_field") not in (None, name):
            raise ValueError("is also the partition field of the target; remove `partition_field`")
        if info.data.get("form") == "generations":
            raise ValueError(
                "needs the form 'versioned'; use that, or a view with `partition` for each value"
            )
        return checked_partition_field(name)

    @field_validator("key_fields")
    @classmethod
    def _paths(cls, paths: list[str]) -> list[str]:
        return list(map(_checked_path, paths))

    @field_validator("freeze")
    @classmethod
    def _freeze(cls, freeze: Freeze, info: ValidationInfo) -> Freeze:
        if info.data.get("form") == "generations":
            raise ValueError("needs the form 'versioned', as a new generation has only what the source gives")
        if freeze.field == info.data.get("stamp"):
            raise ValueError("names the `stamp`; name the date that the row is about")
        return freeze

    @field_validator("stamp")
    @classmethod
    def _stamp(cls, name: str, info: ValidationInfo) -> str:
        if problem := _unfit_as_stamp(
            name,
            info.data.get("key_fields"),
            info.data.get("partition_by") or info.data.get("partition_field"),
        ):
            raise ValueError(f'{name!r} {problem}; name a top-level field of its own, such as "updatedAt"')
        return name

    @field_validator("lookback")
    @classmethod
    def _lookback(cls, seconds: float, info: ValidationInfo) -> float:
        if info.data.get("partition_by") is not None:
            raise ValueError(
                "does not work with `partition_by`; group by that field too, or remove one of the two"
            )
        if info.data.get("refresh_every") is None:
            raise ValueError(
                "needs `refresh_every`, which says how often to read; set it, or remove `lookback`"
            )
        return seconds

    @field_validator("together")
    @classmethod
    def _together(cls, name: str, info: ValidationInfo) -> str:
        if info.data.get("form") == "generations":
            raise ValueError("needs the form 'versioned', whose pages have an `as_of`; remove one of the two")
        return name

    @field_validator("readers", mode="plain", json_schema_input_type=Readers)
    @classmethod
    def _readers(cls, value: Any, info: ValidationInfo) -> Readers:
        readers = parse_readers(value)
        check_readers(readers, info.data)
        return readers

    @field_validator("collation")
    @classmethod
    def _collation(cls, collation: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(collation.get("locale"), str):
            raise ValueError('needs a locale, as in {"locale": "en", "strength": 2}')
        return collation


_FIELDS = [field.alias or name for name, field in Definition.model_fields.items()]
_INNER_FIELDS: dict[Any, Any] = {
    "indexes": Index.model_fields,
    "freeze": Freeze.model_fields,
    "into": Into.model_fields,
}


def _checked_path(path: str) -> str:
    if any(not part or part[0] == "$" or "\0" in part for part in path.split(".")):
        raise ValueError(f'{path!r} is not a field path; write it like "customer.id", with no $')
    return path


def _unfit_as_stamp(name: str, key_fields: list[str] | None, partition_field: str | None) -> str | None:
    if name.startswith("$") or "." in name or "\0" in name:
        return "is not a plain field name"
    if name == "_id" or name in BOOKKEEPING:
        return "is kept by the storage"
    if name == (partition_field or DEFAULT_PARTITION_FIELD):
        return "is the partition field"
    if any(path_of(path)[0] == name for path in key_fields or ()):
        return "is in `key_fields`"
    return None


def spelled_out(document: Mapping[str, Any]) -> tuple[dict[str, Any], Output | None]:
    """A view's fields with its pipeline as stages, and the final $merge or $out that it had."""
    fields = {name: value for name, value in document.items() if value is not None or name not in _FIELDS}
    if isinstance(fields.get("pipeline"), str):
        fields["pipeline"] = parse_pipeline(fields["pipeline"])
    return without_output(fields)


def _explained(error: ValidationError) -> ViewError:
    # A misspelt field also shows as a missing one; the misspelling is the more useful to report.
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    field = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        known = list(_INNER_FIELDS[fault["loc"][0]]) if len(fault["loc"]) > 1 else _FIELDS
        written = str(fault["loc"][-1])
        nearest = "_id" if written == "name" else get_close_matches(written, known, 1, cutoff=0)[0]
        return ViewError(
            f"The view has an unknown field {field!r}.", f"The nearest valid one is {nearest!r}."
        )
    if fault["type"] == "missing":
        return ViewError(f"The view has no {field!r}.", "Add it.")
    problem = problem_of(fault)
    next_step = "Give the view its name as `_id`." if field == "_id" else "Correct it."
    return ViewError(f"The view's field {field!r} is wrong: {problem}.", next_step)
