// Memory bars for each card, coloured by model: for the daemon as it runs, and for a plan.

import { byId, element, keyedList, setText } from "./dom.js";
import { percent, size, sum } from "./figures.js";

export function memoryPanel(colourOf) {
  const show = cardList(byId("cards"), colourOf, { observed: true });
  return ({ devices, models, embedding }) => {
    const owners = embedding ? [...models, embedding] : models;
    const parts = owners.flatMap(({ id, workers }) =>
      workers.map((worker) => ({
        id,
        device: worker.device,
        planned: worker.planned_bytes,
        observed: worker.memory_bytes,
      })),
    );
    show(devices, parts);
  };
}

/** Returns a function that draws devices and their parts, each `{id, device, planned, observed}` in bytes. */
export function cardList(list, colourOf, { observed }) {
  const show = keyedList(list, (card) => card.index, () => cardRow(observed));
  return (devices, parts) =>
    show(devices.map((device) => ({ ...device, shares: sharesOf(device, parts, colourOf) })));
}

/** One share for each model on the device, and one for whatever else the driver counts. */
function sharesOf(device, parts, colourOf) {
  const here = parts.filter((part) => part.device === device.index);
  const shares = [...new Set(here.map((part) => part.id))].map((id) => {
    const own = here.filter((part) => part.id === id);
    const observed = own.some((part) => part.observed) ? sum(own, (part) => part.observed) : null;
    return { key: `model ${id}`, label: id, colour: colourOf(id), planned: sum(own, (part) => part.planned), observed };
  });
  const rest = (device.used_bytes ?? 0) - sum(shares, (share) => share.observed);
  return rest > 0 ? [...shares, { key: "other", label: "Other use", colour: "colour-other", observed: rest }] : shares;
}

function cardRow(withObserved) {
  const [name, facts, legend] = [element("h3"), element("span", "quiet"), element("ul", "legend")];
  const bars = [bar("Planned", "planned"), ...(withObserved ? [bar("Observed", "observed")] : [])];
  const showLegend = keyedList(legend, (share) => share.key, legendEntry);

  function update(card) {
    setText(name, `${card.index} · ${card.name}`);
    const busy = card.utilization == null ? "" : `${percent(card.utilization)} busy · `;
    setText(facts, `${busy}budget ${size(card.budget_bytes)} of ${size(card.total_bytes)}`);
    // A plan that does not fit, or a worker on a virtual device, can be larger than the device.
    const amounts = ["planned", "observed"].map((field) => sum(card.shares, (share) => share[field]));
    for (const each of bars) each.update(card, Math.max(card.total_bytes, ...amounts, 1));
    showLegend(card.shares);
  }
  const heading = element("div", "heading", name, facts);
  return { node: element("li", "", heading, ...bars.map((each) => each.node), legend), update };
}

function bar(label, field) {
  const [segments, budget, amount] = [element("div", "segments"), element("div", "budget"), element("span", "amount")];
  const track = element("div", `track ${field}`, segments, budget);
  budget.title = "Budget";
  const show = keyedList(segments, (share) => share.key, () => {
    const node = element("div");
    function update({ colour, label: title, width }) {
      Object.assign(node, { className: colour, title });
      node.style.width = `${100 * width}%`;
    }
    return { node, update };
  });

  function update({ shares, budget_bytes: budgetBytes }, scaleBytes) {
    const known = shares.filter((share) => share[field]);
    show(known.map((share) => ({ ...share, width: share[field] / scaleBytes })));
    budget.style.left = `${(100 * budgetBytes) / scaleBytes}%`;
    const isUnknown = field === "observed" && shares.length > 0 && known.length === 0;
    setText(amount, isUnknown ? "unknown" : size(sum(known, (share) => share[field])));
  }
  return { node: element("div", "bar", element("span", "quiet", label), track, amount), update };
}

function legendEntry() {
  const [name, amounts] = [element("span", "named"), element("span", "quiet")];
  const node = element("li", "", name, amounts);
  function update({ label, colour, planned, observed }) {
    node.className = colour;
    setText(name, label);
    const phrases = [planned && `${size(planned)} planned`, observed && `${size(observed)} observed`];
    setText(amounts, phrases.filter(Boolean).join(", "));
  }
  return { node, update };
}
