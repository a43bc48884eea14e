// Choosing a partition of the chosen view from those that it has.

import { get, messageOf, viewPath } from "../api.js";
import { arrange, byId, html } from "../dom.js";
import { cell, literal } from "../values.js";

const TYPING_MS = 150;
const MOST_STOPPED = 20;

/** As the daemon reads it back. */
const spelled = (partition) => (typeof partition === "string" ? cell(partition) : literal(partition));
/** Without the quotes and the type that a spelling may have around it. */
const bare = (text) => text.trim().replace(/^\w+\(|\)$/g, "").replace(/^["']|["']$/g, "");

export class Tenants {
  #view;
  #asking = new AbortController();
  #typing;

  /** `field` has the partition as text, and `onChoice` is called when that has been chosen. */
  constructor(field, onChoice) {
    this.field = field;
    this.onChoice = onChoice;
    field.addEventListener("input", () => {
      clearTimeout(this.#typing);
      this.#typing = setTimeout(() => this.#list(field.value), TYPING_MS);
    });
  }

  /** `view` gives the present status of a view with `partition_by`. Without it, there is nothing to choose. */
  offer(view) {
    if (view === this.#view) return;
    this.#asking.abort();
    this.#view = view;
    this.field.hidden = byId("tenants").hidden = !view;
    byId("tenants").replaceChildren();
    if (view) this.#list("");
  }

  /** Spells the typed text as the one partition that it stands for, as an ObjectId's digits do. */
  async complete() {
    clearTimeout(this.#typing);
    const typed = this.field.value;
    const found = this.#view && typed ? await this.#list(typed) : [];
    const meant = found.filter((each) => bare(each).toLowerCase() === bare(typed).toLowerCase());
    if (meant.length === 1 && this.field.value === typed) this.field.value = meant[0];
  }

  async #list(typed) {
    this.#asking.abort();
    if (!this.#view) return [];
    const [{ signal }, view, containing] = [(this.#asking = new AbortController()), this.#view(), bare(typed)];
    try {
      const { partitions, has_more } = await get(viewPath(view.name, "/partitions", { containing }), signal);
      const stopped = view.stopped.map(spelled);
      const first = stopped.filter((text) => text.toLowerCase().includes(containing.toLowerCase()));
      const texts = [...new Set([...first.slice(0, MOST_STOPPED), ...partitions.map(spelled)])];
      const note = has_more ? "Type to find the others." : texts.length ? null : "No tenant matches.";
      const buttons = texts.map((text) => this.#button(text, stopped.includes(text)));
      arrange(byId("tenants"), [...buttons, ...(note ? [html("span", { class: "note" }, note)] : [])]);
      return texts;
    } catch (error) {
      if (!signal.aborted) byId("tenants").replaceChildren(html("span", { class: "note" }, messageOf(error)));
      return [];
    }
  }

  #button(text, isStopped) {
    const button = html("button", { type: "button", class: isStopped ? "errored" : "" }, text, isStopped ? " (stopped)" : "");
    button.addEventListener("click", () => {
      this.field.value = text;
      this.onChoice();
    });
    return button;
  }
}
