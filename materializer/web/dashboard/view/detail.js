// The chosen view: its facts, error, pipeline and explanation, and the panels that it hands itself to.

import { get, messageOf, viewPath } from "../api.js";
import { byId, html, showText } from "../dom.js";
import { bytes, count, duration, percent, stateText } from "../format.js";
import { adviceOn, flawsOf, toneOf } from "../health.js";
import { addHistory } from "../overview/plot.js";
import { cell, literal } from "../values.js";
import { showConsumers } from "./consumers.js";
import { showFailures } from "./failures.js";
import { drawPlan } from "./plan.js";
import { followRows, offerPartitions } from "./rows.js";

const ASK_AGAIN_MS = 10_000; // an edit of the pipeline need not show in the view's status
const PIPELINE_WIDTH = 52;

let current;

export function showDetail(view) {
  byId("detail").hidden = !view;
  if (current?.view.name !== view?.name) choose(view);
  if (!view) return;
  current.view = view;
  showText(byId("name"), view.name);
  byId("state").className = `state ${toneOf(view)}`;
  showText(byId("state"), [stateText(view), ...flawsOf(view).map(({ text }) => text)].join(" · "));
  showText(byId("advice"), adviceOn(view));
  showText(byId("error"), view.error);
  showFacts(view);
  showConsumers(view.consumers);
  drawPlan(view.nodes);
  const standing = `${view.state} ${view.strategy} ${view.skipped} ${view.late} ${view.error}`;
  if (standing !== current.standing || performance.now() - current.asked > ASK_AGAIN_MS) {
    Object.assign(current, { standing, asked: performance.now() });
    describe(current);
    showFailures(view);
  }
}

function choose(view) {
  current?.leaving.abort();
  current = view && { view, leaving: new AbortController() };
  byId("pipeline").replaceChildren();
  byId("explanation").replaceChildren();
  showText(byId("printed-plan"), null);
  showFailures(undefined);
  const choice = current;
  followRows(choice && (() => choice.view));
}

function showFacts(view) {
  const facts = {
    Strategy: view.strategy,
    Rows: count(view.rows),
    Lag: duration(view.lag_seconds),
    Load: percent(view.load),
    "As of": view.as_of && new Date(view.as_of.$timestamp.t * 1000).toLocaleTimeString("en-GB"),
    Skipped: view.skipped ? count(view.skipped) : null,
    "Late documents": view.late ? count(view.late) : null,
    "Partly expired when built": view.partial?.map(cell).join(", ").replaceAll("T00:00:00Z", ""),
    "Frozen early": view.kept ? count(view.kept) : null,
    "Stopped partitions": view.stopped.length ? count(view.stopped.length) : null,
    Tables: view.table_bytes ? bytes(view.table_bytes) : null,
    Source: view.collections[0],
    "Source database": view.source_database,
    Target: view.target,
    Into: view.into,
    Partition: view.partition === null ? null : cell(view.partition),
    Together: view.together,
    "Read as plain collections": view.plain_inputs.length ? `${view.plain_inputs.join(", ")} (paused or periodic)` : null,
  };
  const known = Object.entries(facts).filter(([, text]) => text);
  byId("facts").replaceChildren(
    ...known.map(([name, text]) => html("div", {}, html("dt", {}, name), html("dd", { title: text }, text))),
  );
}

async function describe(choice) {
  const { signal } = choice.leaving;
  try {
    const { definition, explanation, lag_history } = await get(viewPath(choice.view.name), signal);
    addHistory(choice.view.name, lag_history);
    offerPartitions(Boolean(definition.partition_by));
    const described = literal([definition, explanation]);
    if (described === choice.described) return;
    choice.described = described;
    byId("pipeline").replaceChildren(...highlighted(pipelineText(definition.pipeline)));
    showText(byId("printed-plan"), explanation?.plan);
    byId("explanation").replaceChildren(...explained(explanation));
  } catch (error) {
    if (!signal.aborted && !choice.described) byId("explanation").replaceChildren(messageOf(error));
  }
}

function pipelineText(pipeline) {
  if (!Array.isArray(pipeline)) return typeof pipeline === "string" ? pipeline : cell(pipeline);
  return pipeline.map((stage) => literal(stage, PIPELINE_WIDTH)).join(",\n") || "[]";
}

function highlighted(text) {
  return text
    .split(/("(?:[^"\\]|\\.)*"|\$\w+)/)
    .map((part, index) => (index % 2 ? html("span", { class: part[0] === "$" ? "operator" : "text" }, part) : part));
}

function explained(explanation) {
  if (!explanation) return [html("p", { class: "note" }, "The view has no plan, as its definition is refused.")];
  const paragraph = (title, ...parts) => html("p", {}, html("b", {}, title), ...parts);
  return [
    paragraph(`Why ${explanation.strategy}`, explanation.reason),
    ...explanation.collections.map((read) => paragraph(`A change to ${read.collection} costs`, read.cost)),
    paragraph("A row is known by", explanation.identity),
    ...explanation.advice.map((advice) => paragraph("Advice", advice)),
    ...explanation.indexes.map((index) => paragraph(`An index ${index.purpose}`, html("code", {}, index.command))),
  ];
}
