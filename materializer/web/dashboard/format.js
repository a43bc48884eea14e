// Numbers and states as text for people.

export const count = (number) => number.toLocaleString("en-US");

export const several = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const shorten = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

/** Names often differ only at their end, so it is the middle that goes. */
export function shortenName(name, length) {
  const half = Math.floor((length - 1) / 2);
  return name.length > length ? `${name.slice(0, half)}…${name.slice(-half)}` : name;
}

export const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`);

export function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${+seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

export function stateText(view) {
  const progress = view.progress !== null ? ` ${Math.floor(view.progress * 100)}%` : "";
  const phase = view.phase ? ` (${view.phase.replaceAll("_", " ")})` : "";
  return view.state + progress + phase;
}

export function bytes(number) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, number)) / 3));
  return `${+(number / 1000 ** power).toFixed(1)} ${["bytes", "kB", "MB", "GB", "TB"][power]}`;
}
