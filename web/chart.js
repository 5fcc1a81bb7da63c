// Draws Quench Optimize's trials: time against error, above their table. A saved workflow brings its own data, so
// all of it becomes numbers or `textContent`.
const SVG = "http://www.w3.org/2000/svg";
const BOX = { width: 520, height: 200, left: 50, right: 22, top: 22, bottom: 34 };
const LINE = 14; // of a label

export const CHART_STYLE = `
.quench-text svg { display: block; width: 100%; max-width: ${BOX.width}px; aspect-ratio: ${BOX.width} / ${BOX.height};
  font-size: 11px; fill: var(--input-text); }
.quench-text svg line { stroke: var(--descrip-text); }
.quench-text svg .grid { opacity: 0.25; }
.quench-text svg .limit { stroke-dasharray: 4 3; }
.quench-text svg .out { fill: none; stroke: var(--input-text); }
.quench-text svg .chosen { fill: #1f9d55; stroke: var(--input-text); }
.quench-text svg .input { stroke: var(--comfy-input-bg); }
.quench-text table { border-collapse: collapse; margin: 4px 0; width: 100%; font-size: 11px; }
.quench-text td { padding: 1px 4px; vertical-align: top; border-top: 1px solid var(--border-color); }
.quench-text td:is(:nth-child(n + 3):not(:last-child), :first-child) { text-align: right; white-space: nowrap; }
.quench-text tr:first-child td { border: 0; color: var(--descrip-text); }
.quench-text tr.chosen { font-weight: bold; }
`;

function shape(name, attributes, text) {
  const element = document.createElementNS(SVG, name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  if (text !== undefined) element.textContent = text;
  return element;
}

/** Round numbers from zero to just past `most`. */
function ticks(most) {
  const unit = 10 ** Math.floor(Math.log10(most / 4));
  const step = [1, 2, 5, 10].map((each) => each * unit).find((each) => most / each <= 5);
  return Array.from({ length: Math.ceil(most / step) + 1 }, (_, index) => Number((index * step).toPrecision(3)));
}

/** The centre of a label beside a point, or else above or below it, where it covers nothing. */
function freePlace({ x, y }, width, taken) {
  const side = width / 2 + 9;
  const places = [0, -1, 1, -2, 2, -3, 3, -4, 4].flatMap((lines) =>
    (lines ? [0, side - 6, 6 - side] : [side, -side]).map((shift) => ({ x: x + shift, y: y + lines * LINE, width })),
  );
  const inside = (at) =>
    at.x - width / 2 > BOX.left && at.x + width / 2 < BOX.width && at.y > BOX.top && at.y < BOX.height - BOX.bottom - 4;
  const covers = (at, other) => Math.abs(at.x - other.x) < (width + other.width) / 2 + 2 && Math.abs(at.y - other.y) < 12;
  return places.find((at) => inside(at) && !taken.some((other) => covers(at, other))) ?? places[0];
}

export function chart({ trials, max_error }) {
  const points = (Array.isArray(trials) ? trials : [])
    .map((trial, index) => ({ ...trial, number: index + 1 }))
    .filter(({ ms, error }) => Number.isFinite(ms) && ms > 0 && Number.isFinite(error));
  if (!points.length || !(max_error > 0)) return [];
  const across = ticks(105 * Math.max(max_error, ...points.map(({ error }) => error)));
  const up = ticks(1.05 * Math.max(...points.map(({ ms }) => ms)));
  const [right, bottom] = [BOX.width - BOX.right, BOX.height - BOX.bottom];
  const x = (percent) => BOX.left + 10 + (percent / across.at(-1)) * (right - BOX.left - 10);
  const y = (ms) => bottom - (ms / up.at(-1)) * (bottom - BOX.top);
  const label = (left, top, text, anchor = "middle") => shape("text", { x: left, y: top, "text-anchor": anchor }, text);

  const svg = shape("svg", { viewBox: `0 0 ${BOX.width} ${BOX.height}`, role: "img" });
  svg.append(shape("title", {}, "Time for a step against error, for each trial"));
  for (const ms of up) {
    svg.append(shape("line", { x1: BOX.left, x2: right, y1: y(ms), y2: y(ms), class: ms ? "grid" : "" }));
    svg.append(label(BOX.left - 5, y(ms) + 4, ms.toLocaleString("en"), "end"));
  }
  svg.append(...across.map((percent) => label(x(percent), bottom + 14, `${percent}%`)));
  const limit = x(100 * max_error);
  svg.append(shape("line", { x1: limit, x2: limit, y1: BOX.top - 6, y2: bottom, class: "limit" }));
  svg.append(label(Math.max(limit, 110), 11, "max_error"), label(2, 11, "ms a step", "start"));
  svg.append(label((BOX.left + right) / 2, BOX.height - 4, "error against the input MODEL"));

  const rank = ({ chosen, input }) => 2 * Boolean(chosen) + Boolean(input);
  const placed = points.map((point) => ({ ...point, x: x(100 * point.error), y: y(point.ms) }));
  const taken = placed.map((point) => ({ x: point.x, y: point.y, width: 10 }));
  const marks = [];
  for (const point of placed.sort((a, b) => rank(b) - rank(a))) {
    const kind = point.chosen ? "chosen" : point.reason ? "out" : point.input ? "input" : "";
    const mark = point.input
      ? shape("rect", { x: point.x - 5, y: point.y - 5, width: 10, height: 10, class: kind })
      : shape("circle", { cx: point.x, cy: point.y, r: point.chosen ? 6 : 3.5, class: kind });
    mark.append(shape("title", {}, String(point.name)));
    marks.unshift(mark); // the chosen one ends on top
    const text = [point.number, point.input && "input", point.chosen && "chosen"].filter(Boolean).join(" ");
    const place = freePlace(point, 6.5 * text.length, taken);
    taken.push(place);
    if (Math.abs(place.y - point.y) > LINE) {
      const end = place.y + (Math.sign(point.y - place.y) * LINE) / 2;
      svg.append(shape("line", { x1: point.x, y1: point.y, x2: place.x, y2: end }));
    }
    svg.append(label(place.x, place.y + 4, text));
  }
  svg.append(...marks);
  return [svg];
}

/** Of lines whose cells are set apart by bars. */
export function table(lines) {
  const element = document.createElement("table");
  for (const line of lines) {
    const [row, cells] = [element.insertRow(), line.split("|").slice(1).map((cell) => cell.trim())];
    for (const cell of cells) row.insertCell().textContent = cell;
    row.classList.toggle("chosen", cells.at(-1) === "chosen");
  }
  return element;
}
