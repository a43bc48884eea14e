// The dependency graph: collections on the left, and each view to the right of all that it reads.

import { byId, linkTo, showText, svg } from "./dom.js";
import { shorten } from "./format.js";

const MAX_VIEWS = 30;
const [WIDTH, HEIGHT, COLUMN, LINE] = [148, 24, 204, 31];

let drawn;

export function drawGraph(views, chosen) {
  const isWhole = views.length <= MAX_VIEWS;
  const around = isWhole ? views : relatives(views, chosen);
  const nodes = nodesOf(around.slice(0, MAX_VIEWS));
  const part = around.length > MAX_VIEWS ? `the nearest ${MAX_VIEWS} to` : "around";
  showText(byId("graph-note"), isWhole ? null : `${part} the chosen view`);
  const picture = JSON.stringify([chosen?.name, [...nodes]]);
  if (picture === drawn) return;
  drawn = picture;
  const [columns, lines] = place(nodes);
  const graph = byId("graph");
  graph.setAttribute("width", Math.max(0, (columns - 1) * COLUMN + WIDTH + 2));
  graph.setAttribute("height", lines * LINE);
  const isChosen = (node) => node.state !== undefined && node.name === chosen?.name;
  const all = [...nodes.values()];
  const edges = all.flatMap((node) =>
    node.reads.map((id) => edge(nodes.get(id), node, isChosen(node) || isChosen(nodes.get(id)))),
  );
  graph.replaceChildren(...edges, ...all.map((node) => box(node, isChosen(node))));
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
    const collections = view.collections.filter((name) => !inputs.some((i) => byName.get(i).target === name));
    for (const name of collections) nodes.set(`collection ${name}`, { name, reads: [] });
    const reads = [...inputs.map((name) => `view ${name}`), ...collections.map((name) => `collection ${name}`)];
    nodes.set(`view ${view.name}`, { name: view.name, state: view.state, reads });
  }
  return nodes;
}

/** Gives each node a place, as level with what it reads as there is room for. Returns columns and lines. */
function place(nodes) {
  const columnOf = (node) => {
    if (node.column === undefined) {
      node.column = 0; // ends the walk around a cycle
      node.column = Math.max(0, ...node.reads.map((id) => columnOf(nodes.get(id)) + 1));
    }
    return node.column;
  };
  const columns = [];
  for (const node of nodes.values()) (columns[columnOf(node)] ??= []).push(node);
  const lines = Math.max(0, ...columns.flatMap((column) => column.length));
  columns.forEach((column, index) => {
    const wish = (node) =>
      node.reads.length
        ? node.reads.reduce((sum, id) => sum + (nodes.get(id).line ?? 0), 0) / node.reads.length
        : ((column.indexOf(node) + 0.5) * lines) / column.length - 0.5;
    let free = 0;
    [...column]
      .sort((a, b) => wish(a) - wish(b))
      .forEach((node, rank) => {
        node.line = Math.min(Math.max(wish(node), free), lines - column.length + rank);
        [node.x, node.y, free] = [index * COLUMN + 1, node.line * LINE + 3, node.line + 1];
      });
  });
  return [columns.length, lines];
}

function edge(from, to, isChosen) {
  const [x, y, endY] = [from.x + WIDTH, from.y + HEIGHT / 2, to.y + HEIGHT / 2];
  const middle = (x + to.x) / 2;
  const d = `M${x},${y} C${middle},${y} ${middle},${endY} ${to.x},${endY}`;
  return svg("path", { d, class: isChosen ? "edge chosen" : "edge" });
}

function box({ name, state, x, y }, isChosen) {
  const parts = [
    svg("title", {}, name),
    svg("rect", { x, y, width: WIDTH, height: HEIGHT, rx: state ? 6 : 12 }),
    svg("text", { x: x + (state ? 22 : 14), y: y + 16 }, shorten(name, 19)),
  ];
  if (!state) return svg("g", { class: "node collection" }, ...parts);
  const dot = svg("circle", { cx: x + 12, cy: y + HEIGHT / 2, r: 3.5, class: state });
  return svg("a", { href: linkTo(name), class: isChosen ? "node chosen" : "node" }, ...parts, dot);
}
