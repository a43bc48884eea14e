// Rows as a table. A cell holds the start of a long value, and a row opens whole in a dialog.

import { fieldsOf } from "../api.js";
import { arrange, byId, html, moveWithArrows, showText } from "../dom.js";
import { several, shorten } from "../format.js";
import { cell, isNumber } from "../values.js";
import { openRow } from "./open-row.js";

const MAX_COLUMNS = 40;
const MAX_CELL = 200;

const body = byId("rows").tBodies[0];
const keepTabStop = moveWithArrows(body, "tr");

export class Table {
  #fields = [];
  #lines = new Map();
  #rows = new Map();

  constructor() {
    byId("rows").tHead.replaceChildren();
    body.replaceChildren();
    showText(byId("columns-note"), null);
  }

  show(rows) {
    const marksChanges = this.#lines.size > 0;
    this.#rows = new Map(rows.map(({ key, value }) => [key, value]));
    const values = rows.map(({ value }) => new Map(fieldsOf(value)));
    const present = new Set(values.flatMap((row) => [...row.keys()]));
    const kept = this.#fields.filter((field) => present.has(field));
    const fields = [...new Set([...kept, ...present])].slice(0, MAX_COLUMNS);
    if (JSON.stringify(fields) !== JSON.stringify(this.#fields)) this.#layOut(fields, values);
    const more = present.size - fields.length;
    showText(byId("columns-note"), more ? `Open a row to see ${several(more, "more field")}.` : null);
    this.#lines = new Map(rows.map(({ key }) => [key, this.#lines.get(key) ?? this.#newLine(key)]));
    const lines = [...this.#lines.values()];
    arrange(body, lines);
    lines.forEach((line, rank) => {
      fields.forEach((field, index) => write(line.cells[index], values[rank].get(field), marksChanges));
    });
    keepTabStop();
  }

  #newLine(key) {
    const line = html("tr", { tabindex: -1 }, ...this.#fields.map(() => html("td", {})));
    const open = () => openRow(key, this.#rows.get(key));
    line.addEventListener("click", () => getSelection().isCollapsed && open());
    line.addEventListener("keydown", (event) => event.key === "Enter" && (event.preventDefault(), open()));
    return line;
  }

  #layOut(fields, values) {
    this.#fields = fields;
    for (const line of this.#lines.values()) line.replaceChildren(...fields.map(() => html("td", {})));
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
