// Memory bars for each device and for the host, coloured by model. They show the running daemon or a plan.

import { byId, element, keyedList, setText } from "./dom.js";
import { percent, size, sum } from "./figures.js";

const HOST = "host";

export function memoryPanel(colourOf) {
  const show = deviceList(byId("cards"), colourOf, { observed: true });
  return ({ devices, host, models, embedding }) => {
    const owners = embedding ? [...models, embedding] : models;
    const parts = owners.flatMap(({ id, workers }) =>
      workers.map((worker) => ({
        id,
        device: worker.device,
        planned: worker.planned_bytes,
        observed: worker.memory_bytes,
        onHost: worker.host_bytes,
      })),
    );
    show(devices, host, parts);
  };
}

/**
 * Returns a function that draws the devices, and the host if a model keeps anything there. Each part is
 * `{id, device, planned, observed, onHost}`, in bytes. A part whose device is null is wholly on the host.
 */
export function deviceList(list, colourOf, { observed }) {
  const show = keyedList(list, (device) => device.index, (key) => deviceRow(observed && key !== HOST));
  return (devices, host, parts) => {
    const onHost = parts
      .map(({ id, device, planned, onHost: bytes }) => ({ id, device: HOST, planned: device === null ? planned : bytes }))
      .filter((part) => part.planned);
    const rows = host && onHost.length > 0 ? [...devices, { ...host, index: HOST }] : devices;
    show(rows.map((row) => ({ ...row, usages: usagesOf(row, [...parts, ...onHost], colourOf) })));
  };
}

/** Returns a usage for each model on the device, and one for any other memory that the driver reports. */
function usagesOf(device, parts, colourOf) {
  const here = parts.filter((part) => part.device === device.index);
  const usages = [...new Set(here.map((part) => part.id))].map((id) => {
    const own = here.filter((part) => part.id === id);
    const observed = own.some((part) => part.observed) ? sum(own, (part) => part.observed) : null;
    return { key: `model ${id}`, label: id, colour: colourOf(id), planned: sum(own, (part) => part.planned), observed };
  });
  const rest = (device.used_bytes ?? 0) - sum(usages, (usage) => usage.observed);
  return rest > 0 ? [...usages, { key: "other", label: "Other use", colour: "colour-other", observed: rest }] : usages;
}

function deviceRow(withObserved) {
  const [name, facts, legend] = [element("h3"), element("span", "quiet"), element("ul", "legend")];
  const bars = [bar("Planned", "planned"), ...(withObserved ? [bar("Observed", "observed")] : [])];
  const showLegend = keyedList(legend, (usage) => usage.key, legendEntry);

  function update(device) {
    setText(name, device.index === HOST ? "Host memory" : `${device.index} · ${device.name}`);
    const busy = device.utilization == null ? "" : `${percent(device.utilization)} busy · `;
    setText(facts, `${busy}budget ${size(device.budget_bytes)} of ${size(device.total_bytes)}`);
    // A plan that does not fit, or a worker on a virtual device, can be larger than the device.
    const amounts = ["planned", "observed"].map((field) => sum(device.usages, (usage) => usage[field]));
    for (const view of bars) view.update(device, Math.max(device.total_bytes, ...amounts, 1));
    showLegend(device.usages);
  }
  const heading = element("div", "heading", name, facts);
  return { node: element("li", "", heading, ...bars.map((view) => view.node), legend), update };
}

function bar(label, field) {
  const [segments, budget, amount] = [element("div", "segments"), element("div", "budget"), element("span", "amount")];
  const track = element("div", `track ${field}`, segments, budget);
  budget.title = "Budget";
  const show = keyedList(segments, (usage) => usage.key, () => {
    const node = element("div");
    function update({ colour, label: title, width }) {
      Object.assign(node, { className: colour, title });
      node.style.width = `${100 * width}%`;
    }
    return { node, update };
  });

  function update({ usages, budget_bytes: budgetBytes }, scaleBytes) {
    const known = usages.filter((usage) => usage[field]);
    show(known.map((usage) => ({ ...usage, width: usage[field] / scaleBytes })));
    budget.style.left = `${(100 * budgetBytes) / scaleBytes}%`;
    const isUnknown = field === "observed" && usages.length > 0 && known.length === 0;
    setText(amount, isUnknown ? "unknown" : size(sum(known, (usage) => usage[field])));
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
