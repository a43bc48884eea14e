"""A digest of everything that a view's rows and tables depend on. A change in it voids the checkpoint."""

from hashlib import blake2b
from typing import Any, NamedTuple, Self

import bson

from materializer.causes import Cause
from materializer.daemon.registry import Spec
from materializer.plan import Plan
from materializer.targets.placement import Placement

_ENGINE = 4
"""Raise it when an operator stores other entries or state for the same stages."""


class Fingerprint(NamedTuple):
    definition: str
    plan: str
    server: str
    """Both are empty for a view with `lookback`, which a rebuild would cost the rows of expired measurements.

    It goes on with its tables for as long as its plan has them.
    """
    collections: list[str]

    @classmethod
    def of(cls, spec: Spec, plan: Plan, placement: Placement) -> Self:
        nodes = [
            [node.head.description.title, node.stages, [edge.stages for edge in node.edges]]
            for node in plan.nodes
        ]
        tables = [[table.name, table.id_field, table.indexes] for table in plan.tables]
        decided = [
            _ENGINE,
            nodes,
            tables,
            plan.pipeline,
            plan.rows_by,
            vars(plan.identity),
            vars(plan.fallbacks),
            spec.view.on_error,  # it decides whether a stored failure stops its partition
            *(["together"] if spec.view.together and spec.view.partition_by else []),  # as does this
        ]
        uuids = [facts.uuid or "" for _, facts in sorted(spec.facts.items())]
        assert spec.edition is not None
        edition = [spec.edition.release, spec.edition.compatibility, spec.edition.matches]
        keeps_history = any(node.head.keeps_history for node in plan.nodes)
        digests = ("", "") if keeps_history else (_digest(decided), _digest(edition))
        return cls(of_definition(spec, placement), *digests, uuids)

    def __str__(self) -> str:
        return "/".join([f"{self.definition}.{self.plan}.{self.server}", *self.collections])

    def difference(self, earlier: str) -> Cause | None:
        """Say why two fingerprints differ. A migrated one may have one digest for definition and plan."""
        digests, *collections = earlier.split("/")
        definition, _, server, *_ = [*digests.split("."), "", ""]
        is_split = "." in digests
        if is_split and definition != self.definition:
            return "redefined"
        if is_split and any(uuid not in ("", *self.collections) for uuid in collections):
            return "source_replaced"
        if is_split and not self.plan:
            return None
        if server not in ("", self.server):
            return "server_changed"
        return None if earlier == str(self) else "replanned"


def of_definition(spec: Spec, placement: Placement) -> str:
    view, plan = spec.view, spec.plan
    facts = [[name, known.view_on, known.pipeline] for name, known in sorted(spec.facts.items())]
    return _digest(
        [
            view.form,
            placement.signature,
            plan.source,
            plan.as_written,
            view.key_fields,
            view.collation,
            facts,
            view.stamp,
            view.lookback,
            view.partition_by,
            *filter(None, [spec.source_database]),
        ]
    )


def _digest(values: list[Any]) -> str:
    return blake2b(bson.encode({"k": values}), digest_size=16).hexdigest()
