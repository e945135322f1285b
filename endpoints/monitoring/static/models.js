// Each model's state and bottleneck, and the button that unloads it.

import { byId, element, keyedList, setText } from "./dom.js";
import { count, percent, sum } from "./figures.js";

const TONES = { ready: "good", loading: "warning", draining: "warning", failed: "error" };
const TASKS = { embed: "Embeddings", rerank: "Reranking" };
const TITLES = {
  too_few_requests: "Too few requests",
  max_batch_size: "max_batch_size reached",
  cache_full: "Cache full",
  prefill: "Prefill-bound",
  host: "Host-bound",
  link: "Link-bound",
  uneven_stage: "Unbalanced pipeline stage",
  throttled: "Throttled",
  hardware_limit: "At the hardware's limit",
};

export function modelsPanel(api, colourOf) {
  const keyOf = (model) => JSON.stringify([model.id, model.isEmbedding ?? false]);
  const show = keyedList(byId("models"), keyOf, (key) => modelRow(api, colourOf, ...JSON.parse(key)));
  return ({ models, embedding }) => {
    const all = embedding ? [...models, { ...embedding, isEmbedding: true }] : models;
    show(all);
    byId("no-models").hidden = all.length > 0;
  };
}

function modelRow(api, colourOf, id, isEmbedding) {
  const state = element("span");
  const button = element("button", "", "Unload");
  const facts = element("p", "quiet");
  const progress = element("progress");
  const error = element("p", "notice error");
  const [cause, evidence, advice] = [element("h4"), element("p", "quiet"), element("p")];
  const verdict = element("div", "verdict", cause, evidence, advice);
  const heading = element("div", "heading", element("h3", "named", id), state, button);
  button.setAttribute("aria-label", `Unload ${id}`);
  progress.setAttribute("aria-label", `Progress of ${id}`);
  button.addEventListener("click", async () => {
    if (!(await confirmUnload(id))) return;
    // The button is about to go, and focus would go with it.
    byId("models-title").focus();
    button.disabled = true;
    await unload(api, id, isEmbedding);
    button.disabled = false;
  });

  function update(model) {
    setText(state, model.state);
    state.className = `badge ${TONES[model.state] ?? ""}`;
    button.hidden = model.state === "unloaded";
    setText(facts, isEmbedding ? TASKS[model.task] : describe(model));
    progress.hidden = model.task !== "generate" || model.state !== "loading";
    progress.value = model.loaded_share ?? 0;
    setText(error, model.error ?? "");
    verdict.hidden = !model.bottleneck;
    if (model.bottleneck) {
      setText(cause, TITLES[model.bottleneck.cause] ?? model.bottleneck.cause);
      setText(evidence, model.bottleneck.evidence);
      showAdvice(advice, model.bottleneck.advice);
    }
  }
  return { node: element("li", colourOf(id), heading, facts, progress, error, verdict), update };
}

/** The daemon marks the settings in its advice with backticks. */
function showAdvice(node, text) {
  const pieces = text.split("`");
  if (node.textContent === pieces.join("")) return;
  node.replaceChildren(...pieces.map((piece, index) => (index % 2 ? element("code", "", piece) : piece)));
}

function describe({ task, aliases, replicas, held_requests: held, max_seq_len: context }) {
  const total = (field) => sum(replicas, (replica) => replica[field]);
  const serving = replicas.filter((replica) => replica.serving).length;
  const facts = [
    TASKS[task],
    replicas.length > 0 && `${count(total("running"))} running`,
    (replicas.length > 0 || held > 0) && `${count(total("waiting") + held)} waiting`,
    total("cache_tokens") > 0 && `cache ${percent(total("used_cache_tokens") / total("cache_tokens"))} used`,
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

async function unload(api, id, isEmbedding) {
  setText(byId("unload-error"), "");
  try {
    if (isEmbedding) await api.json("v1/model/embedding/unload", { body: {} });
    else await api.json("v1/model/unload", { body: { model_name: id } });
  } catch (error) {
    setText(byId("unload-error"), `Unloading ${id}: ${error.message}`);
  }
}
