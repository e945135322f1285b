// Each model's state, errors and bottleneck, and the buttons that act on it.

import { byId, element, keyedList, setMarkedText, setText } from "./dom.js";
import { count, percent, sum } from "./figures.js";

const TONES = { ready: "good", loading: "warning", restarting: "warning", draining: "warning", failed: "error" };
const TASKS = { embed: "Embeddings", rerank: "Reranking" };
const TITLES = {
  too_few_requests: "Too few requests",
  max_batch_size: "max_batch_size reached",
  cache_full: "Cache full",
  prefill: "Prefill-bound",
  host: "Host-bound",
  link: "Link-bound",
  host_link: "Bound by the link to the host",
  uneven_stage: "Unbalanced pipeline stage",
  throttled: "Throttled",
  hardware_limit: "At the hardware's limit",
};

/** The status's `state`, with the two cases in which a request would wait for the model told apart. */
export function stateOf({ state, restarting, on_demand: onDemand }) {
  if (restarting && state !== "ready") return "restarting";
  return onDemand && state === "unloaded" ? "on demand" : state;
}

export function modelsPanel(api, messages, colourOf, loader) {
  async function post(action, path, body) {
    // The button is about to go, and focus would go with it.
    byId("models-title").focus();
    setText(byId("models-error"), "");
    await api.json(path, { body }).catch((error) => messages.show(byId("models-error"), `${action}: ${error.message}`));
  }
  const actions = {
    ...loader,
    dismiss: (id) => post(`Dismissing ${id}`, "v1/model/load/dismiss", { model_name: id }),
    unload: (id, isEmbedding) =>
      isEmbedding
        ? post(`Unloading ${id}`, "v1/model/embedding/unload", {})
        : post(`Unloading ${id}`, "v1/model/unload", { model_name: id }),
  };
  const keyOf = (model) => JSON.stringify([model.id, model.isEmbedding ?? false]);
  const show = keyedList(byId("models"), keyOf, (key) => modelRow(actions, colourOf, ...JSON.parse(key)));
  return ({ models, embedding, failed_loads: failedLoads }) => {
    const known = embedding ? [...models, { ...embedding, isEmbedding: true }] : models;
    const loadErrors = new Map(failedLoads.map(({ id, error }) => [id, error]));
    // A load that failed leaves no model behind, but its reason still needs a row.
    const gone = [...loadErrors.keys()].filter((id) => !known.some((model) => model.id === id));
    const all = [...known, ...gone.map((id) => ({ id, state: "failed", isGone: true }))];
    show(all.map((model) => ({ ...model, loadError: loadErrors.get(model.id) })));
    byId("no-models").hidden = all.length > 0;
  };
}

function rowButton(label, name, onClick) {
  const button = element("button", "", label);
  button.setAttribute("aria-label", name);
  button.addEventListener("click", onClick);
  return button;
}

function modelRow(actions, colourOf, id, isEmbedding) {
  const [badge, facts, progress] = [element("span"), element("p", "quiet"), element("progress")];
  const [error, loadError] = [element("p", "notice error"), element("p", "notice error")];
  const verdict = verdictView(id, actions);
  const dismiss = rowButton("Dismiss", `Dismiss the failed load of ${id}`, () => actions.dismiss(id));
  const load = rowButton("Load…", `Load ${id}`, () => actions.previewLoad(id));
  const unload = rowButton("Unload", `Unload ${id}`, async () => {
    if (!(await confirmUnload(id))) return;
    unload.disabled = true;
    await actions.unload(id, isEmbedding);
    unload.disabled = false;
  });
  const heading = element("div", "heading", element("h3", "named", id), badge, element("div", "actions", dismiss, load, unload));
  progress.setAttribute("aria-label", `Progress of ${id}`);
  const withoutId = (text) => (text.startsWith(`${id}: `) ? text.slice(`${id}: `.length) : text);

  function update(model) {
    const state = stateOf(model);
    setText(badge, state);
    badge.className = `badge ${TONES[state] ?? ""}`;
    dismiss.hidden = !model.loadError;
    load.hidden = model.isGone || isEmbedding || !["unloaded", "on demand", "failed"].includes(state);
    unload.hidden = model.isGone || model.state === "unloaded";
    setText(facts, model.isGone ? "" : isEmbedding ? TASKS[model.task] : describe(model, state));
    progress.hidden = model.task !== "generate" || state !== "loading";
    progress.value = model.loaded_share ?? 0;
    setText(error, model.error && model.error !== model.loadError ? withoutId(model.error) : "");
    error.classList.toggle("error", state !== "restarting");
    setText(loadError, model.loadError ? `The last load failed: ${withoutId(model.loadError)}` : "");
    verdict.update(model.bottleneck);
  }
  return { node: element("li", colourOf(id), heading, facts, progress, error, loadError, verdict.node), update };
}

function verdictView(id, actions) {
  const [cause, evidence, advice] = [element("h4"), element("p", "quiet"), element("p")];
  let settings = {};
  const apply = rowButton("Apply…", `Apply the advice for ${id}`, () => actions.previewChange(id, settings));
  const node = element("div", "verdict", element("div", "heading", cause, apply), evidence, advice);
  function update(verdict) {
    node.hidden = !verdict || verdict.cause === "none";
    if (node.hidden) return;
    settings = verdict.settings;
    apply.hidden = Object.keys(settings).length === 0;
    setText(cause, TITLES[verdict.cause] ?? verdict.cause);
    setText(evidence, verdict.evidence);
    setMarkedText(advice, verdict.advice);
  }
  return { node, update };
}

function describe({ task, aliases, replicas, held_requests: held, max_seq_len: context }, state) {
  const total = (field) => sum(replicas, (replica) => replica[field]);
  const serving = replicas.filter((replica) => replica.serving).length;
  const expertLookups = total("expert_hits") + total("expert_misses");
  const facts = [
    TASKS[task],
    state === "on demand" && "Its next request loads it",
    replicas.length > 0 && `${count(total("running"))} running`,
    (replicas.length > 0 || held > 0) && `${count(total("waiting") + held)} waiting`,
    total("cache_tokens") > 0 && `cache ${percent(total("used_cache_tokens") / total("cache_tokens"))} used`,
    expertLookups > 0 && `expert cache hit rate ${percent(total("expert_hits") / expertLookups)}`,
    context && `context ${count(context)}`,
    replicas.length > 1 && `${serving} of ${replicas.length} replicas serving`,
    total("restarts") > 0 && `restarts: ${total("restarts")}`,
    aliases.length > 0 && `also ${aliases.join(", ")}`,
  ];
  return facts.filter(Boolean).join(" · ");
}

function confirmUnload(id) {
  const dialog = byId("unload-dialog");
  setText(byId("unload-title"), `Unload ${id}?`);
  // Escape closes the dialog with the value that it had last.
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "unload"), { once: true });
  });
}
