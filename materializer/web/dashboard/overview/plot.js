// The recent lag: what the daemon had recorded when the view was chosen, and what this page has seen since.

import { byId, showText, svg } from "../dom.js";
import { duration, shortenName } from "../format.js";

const [SHORTEST_SPAN, LONGEST_SPAN] = [10, 900];
const CEILINGS = [0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 240, 600, 3600];
const [LEFT, RIGHT, TOP, BOTTOM] = [56, 8, 8, 22];

let samples = [];
let followed;
let latest = [];

export function recordLag(views) {
  latest = views;
  const time = performance.now() / 1000;
  const lag = views.find((view) => view.name === followed)?.lag_seconds ?? null;
  // A paused or errored view falls behind without end, and would flatten every other line.
  const working = views.filter((view) => view.state === "ok" && view.lag_seconds !== null);
  const slowest = working.length ? Math.max(...working.map((view) => view.lag_seconds)) : null;
  samples = [...samples.filter((sample) => time - sample.time < LONGEST_SPAN), { time, lag, slowest }];
}

/** Puts the daemon's record of a view before the samples that this page has taken of it. */
export function addHistory(name, history) {
  if (name !== followed) return;
  const now = performance.now() / 1000;
  const recorded = history.map(({ age, lag, slowest }) => ({ time: now - age, lag, slowest }));
  samples = [...recorded.filter(({ time }) => time < samples[0].time), ...samples];
  drawPlot({ name });
}

export function drawPlot(chosen) {
  if (chosen?.name !== followed) {
    [followed, samples] = [chosen?.name, []];
    recordLag(latest);
  }
  const { width, height } = byId("plot").getBoundingClientRect();
  if (!samples.length || !width) return;
  showText(byId("plot-name"), chosen && shortenName(chosen.name, 30));
  const now = samples.at(-1).time;
  const span = Math.max(SHORTEST_SPAN, now - samples[0].time);
  const series = {
    slowest: samples.map(({ time, slowest }) => [time, slowest]),
    chosen: samples.map(({ time, lag }) => [time, lag]),
  };
  const highest = Math.max(...[...series.slowest, ...series.chosen].map(([, lag]) => lag));
  const ceiling = CEILINGS.find((seconds) => seconds >= highest) ?? highest;
  const x = (time) => width - RIGHT - ((now - time) / span) * (width - LEFT - RIGHT);
  const y = (lag) => height - BOTTOM - (lag / ceiling) * (height - TOP - BOTTOM);

  const grid = [0, ceiling / 2, ceiling].flatMap((lag) => [
    svg("line", { x1: LEFT, x2: width - RIGHT, y1: y(lag), y2: y(lag) }),
    svg("text", { x: LEFT - 8, y: y(lag) + 4, "text-anchor": "end" }, duration(lag)),
  ]);
  const times = Object.entries({ start: span, middle: span / 2, end: 0 }).map(([anchor, ago]) => {
    const label = ago ? `${duration(Math.round(ago))} ago` : "now";
    return svg("text", { x: x(now - ago), y: height - 4, "text-anchor": anchor }, label);
  });
  const curves = Object.entries(series).flatMap(([name, lags]) => {
    const known = lags.filter(([, lag]) => lag !== null);
    if (!known.length) return [];
    const points = known.map(([time, lag]) => `${x(time)},${y(lag)}`).join(" ");
    const floor = `${x(known.at(-1)[0])},${y(0)} ${x(known[0][0])},${y(0)}`;
    return [svg("polygon", { class: name, points: `${points} ${floor}` }), svg("polyline", { class: name, points })];
  });
  byId("plot").replaceChildren(...grid, ...times, ...curves);
}
