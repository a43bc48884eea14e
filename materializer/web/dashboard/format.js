// Values as text for people.

const WRAPPERS = ["$oid", "$date", "$numberDecimal", "$numberDouble", "$numberLong"];

export const count = (number) => number.toLocaleString("en-US");

export const several = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const shorten = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

export function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${+seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

export const stateText = (view) =>
  view.state === "building" && view.progress ? `building ${Math.floor(view.progress * 100)}%` : view.state;

export const isNumber = (value) =>
  ["number", "bigint"].includes(typeof value) || value?.$numberDecimal !== undefined;

/** A field of a row: text, dates and ids bare, the rest as a literal. */
export function cell(value) {
  if (value === undefined) return "";
  if (typeof value === "string") return value;
  const wrapper = WRAPPERS.find((name) => value?.[name] !== undefined);
  return wrapper && Object.keys(value).length === 1 ? cell(value[wrapper]) : literal(value);
}

/** As mongosh would take it, broken into lines where it is longer than `width`. */
export function literal(value, width = Infinity, indent = "", taken = 0) {
  if (typeof value === "string") return JSON.stringify(value);
  if (value === null || typeof value !== "object") return String(value);
  const isArray = Array.isArray(value);
  const parts = (room, inward) =>
    Object.entries(value).map(([name, inner]) => {
      const label = isArray ? "" : `${/^[$a-z_][$\w]*$/i.test(name) ? name : JSON.stringify(name)}: `;
      return label + literal(inner, room, inward, label.length);
    });
  const [open, close] = isArray ? "[]" : "{}";
  const line = open + parts(Infinity, "").join(", ") + close;
  if (indent.length + taken + line.length <= width) return line;
  if (Object.keys(value).length <= 1) return open + parts(width, indent).join("") + close;
  const inward = `${indent}  `;
  return `${open}\n${inward}${parts(width, inward).join(`,\n${inward}`)}\n${indent}${close}`;
}
