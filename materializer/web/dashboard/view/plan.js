// The chosen view's plan as a graph, with what each node costs.

import { drawDiagram } from "../diagram.js";
import { byId, html, svg } from "../dom.js";
import { bytes, duration, several } from "../format.js";

const [WIDTH, HEIGHT, INSET] = [204, 143, 10];

let drawn;

export function drawPlan(nodes) {
  const picture = JSON.stringify(nodes);
  if (picture === drawn) return;
  drawn = picture;
  const seconds = nodes.reduce((sum, node) => sum + node.server_seconds, 0);
  const numbered = nodes.map((node, index) => [index + 1, { ...node, number: index + 1, reads: node.inputs }]);
  drawDiagram(byId("plan"), new Map(numbered), { width: WIDTH, height: HEIGHT, box: (node) => box(node, seconds) });
}

/** The bar is the node's share of the time that the view has taken on the server. */
function box({ number, title, stages = [], cost, server_seconds, documents, table_bytes, x, y }, seconds) {
  const spent = [duration(server_seconds), several(documents, "document"), ...(table_bytes ? [bytes(table_bytes)] : [])];
  const share = seconds ? (server_seconds / seconds) * (WIDTH - 2 * INSET) : 0;
  return svg(
    "g",
    { class: "node" },
    svg("rect", { x, y, width: WIDTH, height: HEIGHT, rx: 6 }),
    svg(
      "foreignObject",
      { x: x + INSET, y: y + 6, width: WIDTH - 2 * INSET, height: HEIGHT - 18 },
      html("p", { class: "operation", title }, `${number}. ${title}`),
      html("p", { class: "stages", title: stages.join(" ") }, stages.join(" ")),
      html("p", { class: "cost", title: cost }, cost),
      html("p", { class: "spent" }, spent.map((part) => part.replace(" ", "\u00a0")).join(" · ")),
    ),
    svg("rect", { x: x + INSET, y: y + HEIGHT - 11, width: share, height: 4, rx: 2, class: "share" }),
  );
}
