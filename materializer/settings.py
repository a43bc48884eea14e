"""A daemon's configuration. Each field can also be set as `MATERIALIZER_<NAME>` in the environment."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from materializer.durations import Duration, Period
from materializer.read_preference import read_preference_of
from materializer.validation import NOT_A_FLAG
from storage import StorageError
from storage.log import MAX_TOMBSTONES, WRITE_LEASE, checked_partition_field
from storage.values.form import DEFAULT_PARTITION_FIELD

_PENDING_IDS = 100_000


def _split(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith("["):
        raise ValueError("write the names with commas between them and no brackets")
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Text = Annotated[str, Field(min_length=1)]
Names = Annotated[tuple[Text, ...], NoDecode, BeforeValidator(_split)]
Count = Annotated[int, Field(ge=0, lt=2**53), NOT_A_FLAG]
Size = Annotated[int, Field(gt=0, lt=2**53), NOT_A_FLAG]


class Settings(BaseSettings):
    """The daemon's settings, which docs/reference/configuration.md describes.

    A setting that is not given is read from the variable `MATERIALIZER_<NAME>`, if that is set.
    """

    model_config = SettingsConfigDict(
        env_prefix="MATERIALIZER_",
        env_ignore_empty=True,
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
        str_strip_whitespace=True,
    )

    uri: str = Field(default="mongodb://localhost:27017", repr=False)
    database: str | None = None
    connect_timeout: Period = 30.0

    queues: Names = ()
    default_queue: Text = "default"
    lease: Period = 10.0
    concurrency: Annotated[Size, Field(le=1000)] = 8
    max_load: Annotated[float, Field(gt=0, le=1), NOT_A_FLAG] = 0.4
    rewatch: Duration = 1.0
    close_timeout: Duration = 5.0

    partition_field: str = DEFAULT_PARTITION_FIELD
    timeout: Period | None = None
    max_rows: Size | None = None
    max_tombstones: Count = MAX_TOMBSTONES
    tombstone_ttl: Period = 30 * 86_400.0
    write_lease: Period = WRITE_LEASE
    generation_grace: Duration = 60.0

    max_transaction_rows: Annotated[Size, Field(le=100_000)] = 10_000
    max_transaction_bytes: Annotated[Size, Field(le=16_000_000)] = 4_000_000
    max_pending_ids: Size = _PENDING_IDS
    build_range: Size = 2_000_000
    build_read_preference: Text | None = None

    http: str | None = None
    metrics: str | None = None
    http_token: SecretStr | None = None
    allowed_origins: Names = ()
    jwt_secret: SecretStr | None = None
    jwt_jwks_url: Text | None = Field(default=None, repr=False)
    jwt_audience: Annotated[tuple[Text, ...] | None, NoDecode, BeforeValidator(_split)] = None
    jwt_issuer: Text | None = None
    max_streams: Size = 10_000
    max_streams_per_subject: Size = 20

    push_secret: SecretStr | None = None

    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower)] = "info"
    log_format: Annotated[Literal["auto", "text", "json"], BeforeValidator(_lower)] = "auto"

    @field_validator("partition_field")
    @classmethod
    def _usable_field(cls, name: str) -> str:
        try:
            return checked_partition_field(name)
        except StorageError as error:
            raise ValueError(str(error)) from None

    @field_validator("build_read_preference")
    @classmethod
    def _usable_preference(cls, text: str | None) -> str | None:
        read_preference_of(text or "primary")
        return text

    @property
    def build_reads(self) -> Any:
        """`build_read_preference` as the driver takes it."""
        return read_preference_of(self.build_read_preference or "primary")

    @property
    def max_ids_in_a_pass(self) -> int:
        """A low `max_pending_ids` must not make a long pass begin again and again."""
        return max(self.max_pending_ids, _PENDING_IDS)

    @property
    def served_queues(self) -> tuple[str, ...]:
        return self.queues or (self.default_queue,)
