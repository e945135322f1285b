// Throughput and latency over the last minute, a line for each model.

import { byId, element, keyedList, setText } from "./dom.js";
import { count, duration, sum } from "./figures.js";
import { History, SPAN_S } from "./history.js";

const SVG = "http://www.w3.org/2000/svg";

// Each takes the changes of one model or of several, and gives null if there was nothing to measure.
const rate = (tokens) => (changes) => (changes.length ? sum(changes, (each) => each[tokens] / each.span_s) : null);
const mean = (seconds, events) => (changes) => {
  const number = sum(changes, (each) => each[events]);
  return number > 0 ? sum(changes, (each) => each[seconds]) / number : null;
};

const CHARTS = [
  { title: "Generated tokens/s", measure: rate("generated_tokens"), write: count, leastTop: 10 },
  { title: "Prompt tokens/s", measure: rate("prompt_tokens"), write: count, leastTop: 10 },
  { title: "Time to first token", measure: mean("first_token_s", "first_tokens"), write: duration, leastTop: 0.01 },
  { title: "Time between tokens", measure: mean("token_gap_s", "token_gaps"), write: duration, leastTop: 0.001 },
];

export function chartsPanel(colourOf) {
  const history = new History();
  const charts = CHARTS.map((kind) => chart(kind, colourOf));
  byId("charts").append(...charts.map((each) => each.node));
  return ({ models }) => {
    history.add(performance.now() / 1000, models.filter((model) => model.state !== "unloaded"));
    for (const each of charts) each.update(history.points);
  };
}

function chart({ title, measure, write, leastTop }, colourOf) {
  const [figure, topLabel] = [element("p", "figure"), element("span", "top")];
  const plot = document.createElementNS(SVG, "svg");
  plot.setAttribute("viewBox", "0 0 100 100");
  plot.setAttribute("preserveAspectRatio", "none");
  plot.setAttribute("role", "img");
  const showLines = keyedList(plot, (line) => line.id, (id) => {
    const [node, name] = ["path", "title"].map((tag) => document.createElementNS(SVG, tag));
    name.textContent = id;
    node.append(name);
    node.classList.add(colourOf(id));
    return { node, update: (line) => node.setAttribute("d", line.path) };
  });

  function update(points) {
    const latest = points.at(-1);
    const ids = [...new Set(points.flatMap((point) => [...point.changes.keys()]))];
    const series = ids.map((id) => points.map(({ changes }) => measure(changes.has(id) ? [changes.get(id)] : [])));
    const peak = Math.max(0, ...series.flat());
    const top = roundUp(Math.max(peak, leastTop));
    const places = points.map((point) => 100 * (1 - (latest.timeS - point.timeS) / SPAN_S));
    showLines(ids.map((id, line) => ({ id, path: pathOf(places, series[line], top) })));
    const value = measure([...latest.changes.values()]);
    setText(figure, value === null ? "–" : write(value));
    setText(topLabel, write(top));
    plot.setAttribute("aria-label", `${title} over the last minute, at most ${write(peak)}`);
  }
  const axis = element("div", "axis", element("span", "", `${SPAN_S} s ago`), element("span", "", "now"));
  const heading = element("div", "heading", figure, topLabel);
  return { node: element("div", "panel chart", element("h2", "", title), heading, plot, axis), update };
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 3, 5].find((step) => step * power >= value) ?? 10);
}

/** A run starts with a stroke of no length, so that a lone value shows as a dot. */
function pathOf(places, values, top) {
  const strokes = values.map((value, index) => {
    if (value === null) return "";
    const point = `${places[index].toFixed(2)} ${(100 * (1 - value / top)).toFixed(2)}`;
    return (values[index - 1] ?? null) === null ? `M${point}h0` : `L${point}`;
  });
  return strokes.join("");
}
