// Requests and tokens by the name of the key that sent them.

import { byId, element, keyedList, setText } from "./dom.js";
import { count } from "./figures.js";

const COLUMNS = ["requests", "prompt_tokens", "completion_tokens"];

export function usagePanel() {
  const show = keyedList(byId("usage"), (entry) => entry.name, usageRow);
  return ({ usage, started_at: startedAt }) => {
    const entries = Object.entries(usage).map(([name, totals]) => ({ ...totals, name }));
    show(entries.sort((one, other) => one.name.localeCompare(other.name)));
    byId("usage-panel").hidden = entries.length === 0;
    const since = new Date(startedAt).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    setText(byId("usage-since"), `since ${since}`);
  };
}

function usageRow(name) {
  const [heading, cells] = [element("th", "", name), COLUMNS.map(() => element("td"))];
  heading.scope = "row";
  const update = (entry) => cells.forEach((cell, index) => setText(cell, count(entry[COLUMNS[index]])));
  return { node: element("tr", "", heading, ...cells), update };
}
