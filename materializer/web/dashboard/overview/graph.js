// The dependency graph: collections on the left, and each view to the right of all that it reads.

import { drawDiagram } from "../diagram.js";
import { byId, linkTo, showText, svg } from "../dom.js";
import { shortenName } from "../format.js";
import { toneOf } from "../health.js";

const MAX_VIEWS = 30;
const [NARROWEST, WIDTH, HEIGHT] = [120, 148, 24];

let drawn;

export function drawGraph(views, chosen) {
  const isWhole = views.length <= MAX_VIEWS;
  const around = isWhole ? views : relatives(views, chosen);
  const nodes = nodesOf(around.slice(0, MAX_VIEWS));
  const part = around.length > MAX_VIEWS ? `the nearest ${MAX_VIEWS} to` : "around";
  showText(byId("graph-note"), isWhole ? null : `${part} the chosen view`);
  // On a phone, two columns fit only if they are narrower.
  const width = Math.max(NARROWEST, Math.min(WIDTH, Math.floor((byId("graph-frame").clientWidth - 46) / 2)));
  const picture = JSON.stringify([chosen?.name, width, [...nodes]]);
  if (picture === drawn) return;
  drawn = picture;
  const isChosen = (node) => node.state !== undefined && node.name === chosen?.name;
  drawDiagram(byId("graph"), nodes, { width, height: HEIGHT, isChosen, box: (node) => box(node, width, isChosen(node)) });
}

/** The view, then what it reads and what reads it, nearest first. */
function relatives(views, chosen) {
  const found = new Set(chosen ? [chosen] : []);
  for (const view of found) {
    if (found.size > MAX_VIEWS) break;
    for (const other of views) {
      if (view.inputs.includes(other.name) || other.inputs.includes(view.name)) found.add(other);
    }
  }
  return [...found];
}

function nodesOf(views) {
  const nodes = new Map();
  const byName = new Map(views.map((view) => [view.name, view]));
  for (const view of views) {
    const inputs = view.inputs.filter((name) => byName.has(name));
    const inFull = (name) => (view.source_database ? `${view.source_database}.${name}` : name);
    const collections = view.collections.filter((name) => !inputs.some((i) => byName.get(i).target === name)).map(inFull);
    for (const name of collections) nodes.set(`collection ${name}`, { name, reads: [] });
    const reads = [...inputs.map((name) => `view ${name}`), ...collections.map((name) => `collection ${name}`)];
    nodes.set(`view ${view.name}`, { name: view.name, state: toneOf(view), reads });
    if (!view.into) continue;
    // A node of its own, since a view can read the collection that it writes to.
    const into = inFull(view.into);
    if (!nodes.has(`into ${into}`)) nodes.set(`into ${into}`, { name: into, reads: [] });
    nodes.get(`into ${into}`).reads.push(`view ${view.name}`);
  }
  return nodes;
}

function box({ name, state, x, y }, width, isChosen) {
  const parts = [
    svg("title", {}, name),
    svg("rect", { x, y, width, height: HEIGHT, rx: state ? 6 : 12 }),
    svg("text", { x: x + (state ? 22 : 14), y: y + 16 }, shortenName(name, Math.floor((width - 20) / 6.7))),
  ];
  if (!state) return svg("g", { class: "node collection" }, ...parts);
  const dot = svg("circle", { cx: x + 12, cy: y + HEIGHT / 2, r: 3.5, class: state });
  // The keyboard reaches every view through the list.
  return svg("a", { href: linkTo(name), tabindex: -1, class: isChosen ? "node chosen" : "node" }, ...parts, dot);
}
