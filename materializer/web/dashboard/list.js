// The table of views.

import { arrange, byId, html, linkTo, showText } from "./dom.js";
import { count, duration, stateText } from "./format.js";

const MAX_SHOWN = 200;
const TROUBLED = new Set(["errored", "cycle", "unserved"]);

let lines = new Map();

export function showList(views, chosen) {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const matching = views.filter((view) => {
    const text = `${view.name} ${view.state} ${view.strategy ?? ""}`.toLowerCase();
    return words.every((word) => text.includes(word));
  });
  matching.sort((a, b) => TROUBLED.has(b.state) - TROUBLED.has(a.state));
  const shown = matching.slice(0, MAX_SHOWN);
  lines = new Map(shown.map(({ name }) => [name, lines.get(name) ?? newLine(name)]));
  for (const view of shown) update(lines.get(view.name), view, view === chosen);
  arrange(byId("views"), [...lines.values()]);
  showText(byId("views-note"), note(views.length, matching.length));
}

function newLine(name) {
  const line = html(
    "tr",
    {},
    html("td", { title: name }, html("a", { href: linkTo(name) }, name)),
    html("td", {}, html("span", {})),
    html("td", {}, html("span", { class: "tag" })),
    html("td", { class: "number" }, html("span", {})),
    html("td", { class: "number" }, html("span", {})),
  );
  line.addEventListener("click", () => (location.hash = linkTo(name)));
  return line;
}

function update(line, view, isChosen) {
  const [state, strategy, rows, lag] = line.querySelectorAll("span");
  line.classList.toggle("chosen", isChosen);
  state.className = `state ${view.state}`;
  showText(state, stateText(view));
  showText(strategy, view.strategy);
  showText(rows, count(view.rows));
  showText(lag, duration(view.lag_seconds));
}

function note(all, matching) {
  if (!all) return "No view is declared. Declare one with: materializer apply FILE";
  if (!matching) return "No view matches the filter.";
  return matching > MAX_SHOWN ? `${MAX_SHOWN} of ${count(matching)} views. Filter to find the others.` : null;
}
