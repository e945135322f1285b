// Charts of throughput and latency over the last minute, with a line for each model.

import { byId, element, keyedList, setText } from "./dom.js";
import { count, duration, sum } from "./figures.js";
import { History, SPAN_S } from "./history.js";

const SVG = "http://www.w3.org/2000/svg";

// A measure takes the counter deltas of one or more models, and returns null if there is no data.
const rate = (tokens) => (changes) => (changes.length ? sum(changes, (delta) => delta[tokens] / delta.span_s) : null);
const mean = (seconds, events) => (changes) => {
  const number = sum(changes, (delta) => delta[events]);
  return number > 0 ? sum(changes, (delta) => delta[seconds]) / number : null;
};

const CHARTS = [
  { title: "Generated tokens/s", measure: rate("generated_tokens"), format: count, minTop: 10 },
  { title: "Prompt tokens/s", measure: rate("prompt_tokens"), format: count, minTop: 10 },
  { title: "Time to first token", measure: mean("first_token_s", "first_tokens"), format: duration, minTop: 0.01 },
  { title: "Time between tokens", measure: mean("token_gap_s", "token_gaps"), format: duration, minTop: 0.001 },
];

export function chartsPanel(colourOf) {
  const history = new History();
  const charts = CHARTS.map((kind) => chart(kind, colourOf));
  byId("charts").append(...charts.map((view) => view.node));
  return ({ models }) => {
    history.add(performance.now() / 1000, models.filter(({ task, state }) => task === "generate" && state !== "unloaded"));
    for (const view of charts) view.update(history.points);
  };
}

function chart({ title, measure, format, minTop }, colourOf) {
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
    const top = roundUp(Math.max(peak, minTop));
    const xs = points.map((point) => 100 * (1 - (latest.timeS - point.timeS) / SPAN_S));
    showLines(ids.map((id, line) => ({ id, path: pathOf(xs, series[line], top) })));
    const value = measure([...latest.changes.values()]);
    setText(figure, value === null ? "–" : format(value));
    setText(topLabel, format(top));
    plot.setAttribute("aria-label", `${title} over the last minute, at most ${format(peak)}`);
  }
  const axis = element("div", "axis", element("span", "", `${SPAN_S} s ago`), element("span", "", "now"));
  const heading = element("div", "heading", figure, topLabel);
  return { node: element("div", "panel chart", element("h2", "", title), heading, plot, axis), update };
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 3, 5].find((step) => step * power >= value) ?? 10);
}

/** Each segment starts with a zero-length stroke, so that an isolated value shows as a dot. */
function pathOf(xs, values, top) {
  const strokes = values.map((value, index) => {
    if (value === null) return "";
    const point = `${xs[index].toFixed(2)} ${(100 * (1 - value / top)).toFixed(2)}`;
    return (values[index - 1] ?? null) === null ? `M${point}h0` : `L${point}`;
  });
  return strokes.join("");
}
