// The chosen view's rows, changing live.

import { events, get, messageOf, sleep, viewPath } from "./api.js";
import { arrange, byId, html, showText } from "./dom.js";
import { cell, count, isNumber, several, shorten } from "./format.js";

const MAX_COPIED = 2000;
const MAX_SHOWN = 100;
const MAX_COLUMNS = 12;
const MAX_CELL = 200;
const RETRY_MS = 1000;

const byKey = new Intl.Collator("en", { numeric: true }).compare;

/** Until `signal` aborts. `latest` gives the view's present status. */
export async function followRows(latest, signal) {
  const table = new Table();
  while (!signal.aborted) {
    try {
      await (latest().rows > MAX_COPIED ? followChanges : followAll)(latest().name, table, signal);
    } catch (error) {
      if (!signal.aborted) showText(byId("rows-note"), messageOf(error));
    }
    await sleep(RETRY_MS);
  }
}

/** A small view is copied whole, and shown by key. Returns when it has outgrown that. */
async function followAll(name, table, signal) {
  const rows = new Map();
  await follow(viewPath(name, "/events"), signal, (page) => {
    apply(page, rows);
    const keys = [...rows.keys()].sort(byKey).slice(0, MAX_SHOWN);
    table.show(keys, rows, !page.reset);
    const all = several(rows.size, "row");
    showText(byId("rows-note"), rows.size > MAX_SHOWN ? `the first ${MAX_SHOWN} of ${all}, by key` : all);
    return rows.size <= MAX_COPIED;
  });
}

/** A large view is followed from the end of its log. Returns at a reset, which would send all of it. */
async function followChanges(name, table, signal) {
  const rows = new Map();
  let isFirst = true;
  await follow(viewPath(name, "/events", { since: "now" }), signal, async (page) => {
    if (page.reset) return false;
    apply(isFirst ? await get(viewPath(name, "/changes", { limit: MAX_SHOWN }), signal) : page, rows);
    for (const key of [...rows.keys()].slice(0, -MAX_SHOWN)) rows.delete(key);
    table.show([...rows.keys()].reverse(), rows, !isFirst);
    showText(byId("rows-note"), `${count(rows.size)} of its rows; those that change come to the top`);
    isFirst = false;
    return true;
  });
}

async function follow(path, signal, take) {
  const done = new AbortController();
  try {
    for await (const page of events(path, AbortSignal.any([signal, done.signal]))) {
      if (!(await take(page))) return;
    }
  } finally {
    done.abort();
  }
}

function apply(page, rows) {
  if (page.reset) rows.clear();
  for (const key of page.deleted) rows.delete(key);
  for (const { key, value } of page.changed) {
    rows.delete(key); // a map keeps the order of insertion, which so is the order of change
    rows.set(key, new Map(Object.entries(value)));
  }
}

class Table {
  #fields = [];
  #lines = new Map();

  constructor() {
    byId("rows").tHead.replaceChildren();
    byId("rows").tBodies[0].replaceChildren();
    showText(byId("rows-note"), null);
  }

  show(keys, rows, marksChanges) {
    const values = keys.map((key) => rows.get(key));
    const present = new Set(values.flatMap((row) => [...row.keys()]));
    const kept = this.#fields.filter((field) => present.has(field));
    const fields = [...new Set([...kept, ...present])].slice(0, MAX_COLUMNS);
    if (JSON.stringify(fields) !== JSON.stringify(this.#fields)) this.#layOut(fields, values);
    const newLine = () => html("tr", {}, ...fields.map(() => html("td", {})));
    this.#lines = new Map(keys.map((key) => [key, this.#lines.get(key) ?? newLine()]));
    arrange(byId("rows").tBodies[0], [...this.#lines.values()]);
    for (const [key, line] of this.#lines) {
      fields.forEach((field, index) => write(line.cells[index], rows.get(key).get(field), marksChanges));
    }
  }

  #layOut(fields, values) {
    this.#fields = fields;
    this.#lines.clear();
    const kind = (field) => (values.some((row) => isNumber(row.get(field))) ? "number" : "");
    const heads = fields.map((field) => html("th", { class: kind(field) }, field));
    byId("rows").tHead.replaceChildren(html("tr", {}, ...heads));
  }
}

function write(node, value, marksChange) {
  const text = shorten(cell(value), MAX_CELL);
  if (node.textContent === text) return;
  node.textContent = node.title = text;
  node.className = isNumber(value) ? "number" : "";
  if (marksChange) node.animate({ backgroundColor: ["var(--flash)", "transparent"] }, 1200);
}
