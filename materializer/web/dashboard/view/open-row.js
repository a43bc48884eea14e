// One whole row in a dialog. It changes as the row does.

import { byId, showText } from "../dom.js";
import { literal } from "../values.js";

let opened;

export const openKey = () => (byId("row").open ? opened : null);

export function openRow(key, value) {
  opened = key;
  showText(byId("row-key"), `Row ${key}`);
  showOpenRow(key, value);
  byId("row").showModal();
}

/** With no `value`, the row is gone. */
export function showOpenRow(key, value) {
  if (key !== opened) return;
  showText(byId("row-note"), value ? null : "This row has been deleted.");
  showText(byId("row-value"), value && literal(value, 60));
}
