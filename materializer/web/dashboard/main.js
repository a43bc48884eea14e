// Polls the list of views and hands it to the panels.

import { get, hasToken, messageOf, useToken } from "./api.js";
import { showDetail } from "./detail.js";
import { byId, showText } from "./dom.js";
import { count, several } from "./format.js";
import { drawGraph } from "./graph.js";
import { showList } from "./list.js";
import { drawPlot, recordLag } from "./plot.js";

const PERIOD_MS = 1000;
const PERIOD_PER_VIEW_MS = 4; // a long list costs the daemon more, so it is asked for less often
const PATIENCE_MS = 20_000;

let views = [];
let firstSeen;

async function poll() {
  try {
    const answer = await get("views", AbortSignal.timeout(PATIENCE_MS));
    views = answer.views;
    recordLag(views);
    showText(byId("database"), answer.database);
    document.title = `${answer.database} · materializer`;
    document.querySelector("main").hidden = false;
    showConnection("ok", "live");
    render();
  } catch (error) {
    if (error.status === 401) return askForToken();
    showConnection("errored", "out of date", messageOf(error));
  }
  setTimeout(poll, Math.max(PERIOD_MS, views.length * PERIOD_PER_VIEW_MS));
}

function render() {
  firstSeen ??= views[0]?.name;
  const name = new URLSearchParams(location.hash.slice(1)).get("view") ?? firstSeen;
  const chosen = views.find((view) => view.name === name);
  showTotals();
  showList(views, chosen);
  drawGraph(views, chosen);
  drawPlot(chosen);
  showDetail(chosen);
}

function showTotals() {
  const states = new Map();
  for (const { state } of views) states.set(state, (states.get(state) ?? 0) + 1);
  const rows = views.reduce((sum, view) => sum + view.rows, 0);
  const parts = [...states].map(([state, number]) => `${count(number)} ${state}`);
  showText(byId("totals"), [several(views.length, "view"), ...parts, several(rows, "row")].join("  ·  "));
}

function showConnection(state, text, trouble) {
  byId("connection").className = `state ${state}`;
  showText(byId("connection"), text);
  showText(byId("trouble"), trouble);
}

function askForToken() {
  showConnection("paused", "locked", hasToken() ? "The daemon refused that token." : null);
  showDetail(undefined);
  document.querySelector("main").hidden = true;
  byId("sign-in").hidden = false;
  byId("token").focus();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  useToken(byId("token").value.trim());
  event.target.reset();
  event.target.hidden = true;
  poll();
});
byId("filter").addEventListener("input", render);
addEventListener("hashchange", render);
addEventListener("resize", render);
poll();
