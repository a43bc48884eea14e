// What is wrong with a view, also where its state is "ok".

import { count, several } from "./format.js";

const FAILING = new Set(["errored", "cycle", "unserved"]);

/** Each has a `kind`, by which views are counted and filtered, and a `text` for this view. */
export function flawsOf({ skipped, late, stopped, error_code: code }) {
  const isHeldUp = ["retrying", "no_majority"].includes(code);
  return [
    skipped && { kind: "skipping", text: `skips ${count(skipped)}` },
    late && { kind: "with late documents", text: `${count(late)} late` },
    stopped.length && { kind: "with stopped tenants", text: `${several(stopped.length, "tenant")} stopped` },
    isHeldUp && { kind: "held up", text: "held up" },
  ].filter(Boolean);
}

/** The class that gives a view's colour. */
export const toneOf = (view) => (view.state === "ok" && flawsOf(view).length ? "flawed" : view.state);

/** 2 for a view that has stopped, 1 for one with flaws, and otherwise 0. */
export const urgencyOf = (view) => (FAILING.has(view.state) ? 2 : Number(flawsOf(view).length > 0 || view.error !== null));

/** What a state means and what to do, where the view's own error does not say. */
export function adviceOn({ state }) {
  if (state === "paused") return "The view is paused, so its rows stay as they are. `materializer resume` lets it go on.";
  if (state !== "unserved") return null;
  return (
    "No running daemon holds this view, so its rows stay as they are. Start `materializer run`, " +
    "and if the view has a `queue`, with that queue. After a daemon dies, another takes over within its `lease`."
  );
}
