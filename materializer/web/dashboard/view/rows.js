// Which of the chosen view's rows are shown. They are read again whenever the view changes.

import { get, messageOf, news, sleep, viewPath } from "../api.js";
import { byId, showText } from "../dom.js";
import { Pager } from "../pager.js";
import { openKey, showOpenRow } from "./open-row.js";
import { Table } from "./table.js";
import { Tenants } from "./tenants.js";

/** A view with more rows opens on those that changed last. */
const LARGE = 2000;
const RETRY_MS = 1500;

const form = byId("rows-query");
const pager = new Pager(byId("rows-pager"), restart);
const tenants = new Tenants(form.elements.partition, ask);
let following = new AbortController();
let latest;

/** `view` gives the chosen view's present status. Without it, no view is chosen. */
export function followRows(view) {
  latest = view;
  form.reset();
  if (view && view().rows > LARGE && view().form !== "generations") form.elements.order.value = "changed";
  offerPartitions(false);
  pager.rewind();
  restart();
}

export function offerPartitions(hasMany) {
  tenants.offer(hasMany ? latest : undefined);
}

async function restart() {
  following.abort();
  const { signal } = (following = new AbortController());
  const table = new Table();
  byId("row").close();
  showText(byId("rows-note"), null);
  showText(byId("rows-warning"), null);
  const query = { ...Object.fromEntries(new FormData(form)), offset: pager.offset };
  while (latest && !signal.aborted) {
    try {
      await showUntilChanged(latest(), query, table, signal);
    } catch (error) {
      const needsTenant = error.code === "bad_parameter" && !query.partition;
      if (!signal.aborted) showText(byId("rows-note"), needsTenant ? "Choose a tenant." : messageOf(error));
      if (!signal.aborted) showText(byId("row-note"), messageOf(error));
      await sleep(RETRY_MS);
    }
  }
}

async function showUntilChanged(view, query, table, signal) {
  form.elements.order.hidden = view.form === "generations";
  if (view.form === "generations") {
    await show(view, query, table, signal);
    return sleep(RETRY_MS); // it has no log to follow
  }
  let isShown = false;
  // The first page fixes a place in the log before the rows are read, so that no change is missed.
  for await (const page of news(view.name, query.partition, signal)) {
    showText(byId("rows-warning"), warningOf(page, latest()));
    if (!isShown) await show(view, query, table, signal);
    else if (page.reset || page.has_more || page.changed.length || page.deleted.length) return;
    isShown = true;
  }
}

/** A page has the state that its own readers see. */
function warningOf({ state }, view) {
  if (state === "errored" && view.state === "ok") {
    return "Bad data has stopped this tenant, so these rows are out of date. Failures has the cause.";
  }
  return state === "ok" ? null : `The view is ${state === "cycle" ? "in a cycle" : state}, so these rows may be out of date.`;
}

async function show(view, query, table, signal) {
  const began = performance.now();
  const { rows, has_more } = await get(viewPath(view.name, "/rows", query), signal);
  table.show(rows);
  pager.show(rows.length, has_more);
  const none = query.key ? "No row has that key." : query.offset ? "There are no rows this far on." : "It has no rows.";
  showText(byId("rows-note"), rows.length ? null : none);
  const key = openKey();
  if (key !== null) {
    const isOpen = (row) => row.key === key;
    const alone = () => get(viewPath(view.name, "/rows", { partition: query.partition, key }), signal);
    showOpenRow(key, (rows.find(isOpen) ?? (await alone()).rows.find(isOpen))?.value);
  }
  await sleep(performance.now() - began); // a page deep in a busy view must not keep the server busy
}

function ask() {
  pager.rewind();
  restart();
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  await tenants.complete();
  ask();
});
form.elements.order.addEventListener("change", ask);
form.elements.key.addEventListener("input", () => form.elements.key.value || ask());
