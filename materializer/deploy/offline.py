"""Validating and planning a view with no server to ask."""

from dataclasses import replace

from materializer.client.explain import Explanation, explain
from materializer.pipeline.stages import collections_in
from materializer.plan import Facts, Setting, make_plan
from materializer.views.declared import refuse_if_too_large
from materializer.views.definition import Definition
from storage.server.driver import Document

_TIME_SERIES = (
    "`lookback` needs a time series source and a $group by its time field, which only a server can confirm."
)


def explain_offline(document: Document, partition_field: str) -> Explanation:
    """Explain a view as if it read ordinary collections on a replica set, and advise no index."""
    refuse_if_too_large(document)
    view = Definition.parse(document)
    facts = dict.fromkeys([view.source, *collections_in(view.pipeline)], Facts("collection"))
    if view.lookback:
        facts[view.source] = Facts("timeseries")
    setting = Setting(partition_field, is_target_partitioned=view.partition is not None)
    as_planned = view.model_copy(update={"lookback": None, "mode": "auto"}) if view.lookback else view
    explanation = explain(view.name, make_plan(as_planned, facts, setting), facts)
    if view.lookback:
        explanation = replace(explanation, strategy="unknown", reason=_TIME_SERIES, advice=(_TIME_SERIES,))
    return replace(explanation, advice=(*view.warnings, *explanation.advice), indexes=())
