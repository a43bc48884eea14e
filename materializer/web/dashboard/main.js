// Polls the list of views and hands it to the panels.

import { get, hasToken, messageOf, SILENT, useToken } from "./api.js";
import { byId, html, linkTo, showText } from "./dom.js";
import { count, percent, several, shortenName } from "./format.js";
import { flawsOf } from "./health.js";
import { drawGraph } from "./overview/graph.js";
import { showList } from "./overview/list.js";
import { drawPlot, recordLag } from "./overview/plot.js";
import { showStart } from "./overview/start.js";
import { showDetail } from "./view/detail.js";

const PERIOD_MS = 1000;
const PERIOD_PER_VIEW_MS = 4; // a long list costs the daemon more, so it is asked for less often
const OVERDUE_MS = 2000;
const BUSY = 0.01;

let views = [];
let firstSeen;

const linkedName = () => new URLSearchParams(location.hash.slice(1)).get("view");

async function poll() {
  const outOfDate = (why) => showConnection("errored", "out of date", why);
  const overdue = setTimeout(outOfDate, OVERDUE_MS + views.length, SILENT);
  let answer;
  try {
    answer = await get("views");
  } catch (error) {
    if (error.status === 401 || error.code === "operator_only") return askForToken();
    outOfDate(messageOf(error));
  } finally {
    clearTimeout(overdue);
  }
  setTimeout(poll, Math.max(PERIOD_MS, views.length * PERIOD_PER_VIEW_MS));
  if (answer) show(answer);
}

function show(answer) {
  views = answer.views;
  recordLag(views);
  showText(byId("database"), answer.database);
  document.title = `${answer.database} · materializer`;
  document.querySelector("main").hidden = !views.length;
  showStart(!views.length);
  showConnection("ok", "live");
  render();
}

function render() {
  if (!views.some((view) => view.name === firstSeen)) firstSeen = views[0]?.name;
  const name = linkedName() ?? firstSeen;
  const chosen = views.find((view) => view.name === name);
  // A narrow screen has room for the list or for one view.
  document.body.classList.toggle("has-choice", linkedName() !== null);
  byId("missing").hidden = chosen !== undefined;
  showText(byId("missing-name"), `There is no view ${JSON.stringify(name)}`);
  showTotals();
  showList(views, chosen);
  drawGraph(views, chosen);
  showDetail(chosen);
  drawPlot(chosen);
}

function showTotals() {
  const counts = new Map();
  for (const view of views) {
    const flaws = flawsOf(view).map(({ kind }) => kind);
    for (const kind of view.state === "ok" && flaws.length ? flaws : [view.state, ...flaws]) {
      counts.set(kind, (counts.get(kind) ?? 0) + 1);
    }
  }
  const rows = views.reduce((sum, view) => sum + view.rows, 0);
  const toneOf = (kind) => (kind === "ok" ? "" : views.some(({ state }) => state === kind) ? kind : "flawed");
  const parts = [...counts].map(([kind, number]) => [`${count(number)} ${kind}`, toneOf(kind)]);
  const all = [[several(views.length, "view"), ""], ...parts, [several(rows, "row"), ""]];
  byId("totals").replaceChildren(...all.map(([text, tone]) => html("span", { class: tone }, text)));

  const busiest = views.reduce((most, view) => (view.load > (most?.load ?? BUSY) ? view : most), null);
  showText(byId("busiest"), busiest && `busiest: ${shortenName(busiest.name, 25)} ${percent(busiest.load)}`);
  if (busiest) byId("busiest").href = linkTo(busiest.name);
}

function showConnection(state, text, trouble) {
  byId("connection").className = `state ${state}`;
  showText(byId("connection"), text);
  showText(byId("trouble"), trouble);
  showText(byId("row-trouble"), trouble);
}

function askForToken() {
  showConnection("paused", "locked", hasToken() ? "The daemon refused that token." : null);
  showDetail(undefined);
  showStart(false);
  document.querySelector("main").hidden = true;
  byId("sign-in").hidden = false;
  byId("token").focus();
}

function goToChoice() {
  render();
  scrollTo(0, 0);
  if (linkedName() === null) byId("views").querySelector("[tabindex='0']")?.focus();
  else byId(byId("missing").hidden ? "name" : "missing-name").focus();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  useToken(byId("token").value.trim());
  event.target.reset();
  event.target.hidden = true;
  poll();
});
// A link to the view that is already chosen changes no hash.
byId("views").addEventListener("click", ({ target }) => target.hash === location.hash && goToChoice());
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select") || byId("row").open) return;
  event.preventDefault();
  if (!byId("filter").checkVisibility()) {
    history.pushState(null, "", "#");
    render();
  }
  byId("filter").select();
});
addEventListener("hashchange", goToChoice);
addEventListener("resize", render);
poll();
