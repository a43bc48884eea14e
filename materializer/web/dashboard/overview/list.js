// The table of views.

import { arrange, byId, html, linkTo, moveWithArrows, showText } from "../dom.js";
import { count, duration, percent, stateText } from "../format.js";
import { flawsOf, toneOf, urgencyOf } from "../health.js";
import { Pager } from "../pager.js";

const MAX_SHOWN = 200;

const keepTabStop = moveWithArrows(byId("views"), "a");
const pager = new Pager(byId("views-pager"), () => showList(...given));
let given = [[]];
let lines = new Map();

export function showList(views, chosen) {
  given = [views, chosen];
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const matching = views.filter((view) => {
    const flaws = flawsOf(view).flatMap(({ kind, text }) => [kind, text]);
    const text = [view.name, view.state, view.strategy, ...flaws, ...tiesOf(view)].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
  // A name that was typed in full comes first, however many others contain it.
  const isTyped = (view) => view.name === byId("filter").value;
  const rank = byId("by-load").ariaPressed === "true" ? (view) => view.load : urgencyOf;
  matching.sort((a, b) => isTyped(b) - isTyped(a) || rank(b) - rank(a));
  if (pager.offset >= matching.length) pager.rewind();
  const shown = matching.slice(pager.offset, pager.offset + MAX_SHOWN);
  pager.show(shown.length, pager.offset + shown.length < matching.length, matching.length);
  lines = new Map(shown.map(({ name }) => [name, lines.get(name) ?? newLine(name)]));
  for (const view of shown) update(lines.get(view.name), view, view === chosen);
  arrange(byId("views"), [...lines.values()]);
  keepTabStop();
  showText(byId("views-note"), matching.length ? null : "No view matches the filter.");
}

function newLine(name) {
  const line = html(
    "tr",
    {},
    html("td", { title: name }, html("a", { href: linkTo(name) }, name), html("small", {})),
    html("td", {}, html("span", {}), html("small", { class: "flawed" })),
    html("td", { class: "wide" }, html("span", { class: "tag" })),
    html("td", { class: "number wide" }, html("span", {})),
    html("td", { class: "number load" }, html("span", {})),
    html("td", { class: "number" }, html("span", {})),
  );
  line.addEventListener("click", () => (location.hash = linkTo(name)));
  return line;
}

function update(line, view, isChosen) {
  const [state, strategy, rows, load, lag] = line.querySelectorAll("span");
  const [ties, flaws] = line.querySelectorAll("small");
  line.classList.toggle("chosen", isChosen);
  state.className = `state ${toneOf(view)}`;
  showText(state, stateText(view));
  showText(strategy, view.strategy);
  showText(rows, count(view.rows));
  showText(load, percent(view.load));
  load.parentElement.style.setProperty("--share", `${Math.min(1, view.load) * 100}%`);
  showText(lag, duration(view.lag_seconds));
  showText(ties, tiesOf(view).join(" · "));
  showText(flaws, flawsOf(view).map(({ text }) => text).join(" · "));
}

const tiesOf = ({ source_database: database, together, into }) =>
  [database && `from ${database}`, together && `together: ${together}`, into && `into ${into}`].filter(Boolean);

byId("by-load").addEventListener("click", ({ target }) => {
  target.ariaPressed = String(target.ariaPressed !== "true");
  pager.rewind();
  showList(...given);
});
byId("filter").addEventListener("input", () => {
  pager.rewind();
  showList(...given);
});
byId("filter").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" && event.key !== "ArrowDown") return;
  event.preventDefault();
  const first = byId("views").querySelector("a");
  first?.focus();
  if (event.key === "Enter") first?.click();
});
