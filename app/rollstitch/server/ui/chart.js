// A small line chart. A point without a value is a gap, not a zero.

import { clock, el } from "./dom.js";

const [WIDTH, HEIGHT, MARGIN] = [300, 70, 3];

export function chart(points, format, top) {
  const known = points.filter((point) => point.value !== null);
  const highest = top ?? Math.max(1, ...known.map((point) => point.value));
  const x = (index) => MARGIN + (index * (WIDTH - 2 * MARGIN)) / Math.max(points.length - 1, 1);
  const y = (value) => HEIGHT - MARGIN - (value * (HEIGHT - 2 * MARGIN)) / highest;
  const steps = points.map(({ value }, index) =>
    value === null ? "" : `${(points[index - 1]?.value ?? null) === null ? "M" : "L"}${x(index)} ${y(value)}`,
  );
  const dots = points.map(
    ({ at, value }, index) =>
      value !== null &&
      el("circle", { cx: x(index), cy: y(value), r: 1.6 }, el("title", `${clock(at)}: ${format(value)}`)),
  );
  return el(
    "div.chart",
    el("span.muted", format(highest)),
    el(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" },
      [0, highest].map((value) => el("line", { x1: 0, x2: WIDTH, y1: y(value), y2: y(value) })),
      el("path", { d: steps.join("") }),
      dots,
    ),
    el("div.axis.muted", el("span", clock(points[0].at)), el("span", clock(points.at(-1).at))),
  );
}
