// What the chosen view fails on, each with its document.

import { get, messageOf, viewPath } from "../api.js";
import { byId, html, showText } from "../dom.js";
import { bytes } from "../format.js";
import { Pager } from "../pager.js";
import { literal } from "../values.js";

const pager = new Pager(byId("failures-pager"), load);
let asking = new AbortController();
let shown;
let name;

export function showFailures(view) {
  asking.abort();
  if (name !== view?.name) {
    [name, shown] = [view?.name, null];
    pager.rewind();
    byId("failures").hidden = true;
    byId("failure-list").replaceChildren();
  }
  if (view?.skipped || view?.late || view?.error) load();
  else byId("failures").hidden = true;
}

async function load() {
  asking.abort();
  const { signal } = (asking = new AbortController());
  try {
    const { failures, total } = await get(viewPath(name, "/failures", { offset: pager.offset }), signal);
    if (pager.offset && !failures.length) {
      pager.rewind();
      return await load();
    }
    byId("failures").hidden = !total;
    pager.show(failures.length, pager.offset + failures.length < total, total);
    showText(byId("failures-note"), null);
    const listed = literal(failures);
    if (listed === shown) return; // so that what is open stays open
    shown = listed;
    byId("failure-list").replaceChildren(...failures.map((failure) => item(failure, total === 1)));
  } catch (error) {
    if (signal.aborted) return;
    byId("failures").hidden = false;
    showText(byId("failures-note"), messageOf(error));
  }
}

function item(failure, isOpen) {
  const { kind, collection, key, cause, partition } = failure;
  const place = `${collection ? ` of ${collection}` : ""}${partition === null ? "" : ` in ${literal(partition)}`}`;
  const noun = kind === "into" ? "document" : kind;
  const what = kind !== "late" ? `${noun} ${literal(key)}` : collection ? `late document ${literal(key)}` : "late documents";
  const subject = what + place;
  const summary = html("summary", {}, html("code", {}, subject), " ", html("span", {}, cause));
  return html("details", isOpen ? { open: "" } : {}, summary, html("pre", {}, contentOf(failure)));
}

function contentOf({ kind, collection, key, bytes: size, document }) {
  if (document) return literal(document, 60);
  if (size) return `The document takes ${bytes(size)}, which is too much to show here.`;
  if (kind === "late" && !collection) return "These are counted, but not listed one by one.";
  return ["document", "late", "into"].includes(kind) ? "The document is no longer there." : `The key: ${literal(key, 60)}`;
}
