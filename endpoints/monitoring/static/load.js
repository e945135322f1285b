// Loads a model in two steps: it previews the plan, and then sends the same body as a load.

import { byId, element, optionList, setText } from "./dom.js";
import { count, percent } from "./figures.js";
import { deviceList } from "./memory.js";

export function loadPanel(api, colourOf) {
  const showDevices = deviceList(byId("plan-cards"), colourOf, { observed: false });
  const showNames = optionList(byId("load-names"));
  let models = [];
  let previewed = null;

  function report(state, error = "") {
    setText(byId("load-state"), state);
    setText(byId("load-error"), error);
  }

  function dropPreview() {
    previewed = null;
    byId("plan").hidden = byId("load-progress").hidden = true;
    report("");
  }

  async function suggestNames() {
    // Without suggestions a name can still be typed, and the poll reports an outage.
    const { data } = await api.json("v1/models").catch(() => ({ data: [] }));
    const aliases = models.flatMap((model) => model.aliases);
    showNames(data.map((card) => card.id).filter((name) => !aliases.includes(name)));
  }

  async function preview(event) {
    event.preventDefault();
    dropPreview();
    const body = (previewed = requestBody());
    report("Planning…");
    try {
      const plan = await api.json("v1/model/plan", { body });
      if (previewed !== body) return; // The form changed while planning.
      showDevices(plan.devices, partsOf(plan));
      byId("plan-text").replaceChildren(...describePlan(plan, models));
      byId("load-start").disabled = !plan.fits;
      byId("plan").hidden = false;
      byId("plan").focus();
      report("");
    } catch (error) {
      if (previewed === body) report("", error.message);
    }
  }

  async function load() {
    const body = previewed;
    const progress = byId("load-progress");
    dropPreview();
    progress.removeAttribute("value");
    progress.hidden = false;
    report(`Loading ${body.model_name}…`);
    byId("load-state").focus();
    byId("load-fields").disabled = true;
    try {
      // A draft model's events come first, with a `finished` of their own.
      const isLast = (step) => step.model_type === "model" && step.status === "finished";
      for await (const step of api.events("v1/model/load", { body, isLast })) {
        progress.value = step.module / step.modules;
        const what = step.model_type === "draft" ? `the draft model of ${body.model_name}` : body.model_name;
        if (isLast(step)) report([`Loaded ${what}.`, ...(step.warnings ?? [])].join("\n"));
        else report(`Loading ${what}: ${percent(progress.value)}`);
      }
    } catch (error) {
      progress.hidden = true;
      report("", error.message);
    }
    byId("load-fields").disabled = false;
  }

  byId("load-name").addEventListener("focus", suggestNames);
  byId("load-form").addEventListener("input", dropPreview);
  byId("load-form").addEventListener("submit", preview);
  byId("load-start").addEventListener("click", load);
  return (status) => {
    models = status.models;
  };
}

function requestBody() {
  // JSON leaves out what is undefined, so an empty box keeps the config's value.
  const number = (id) => byId(id).valueAsNumber || undefined;
  return {
    model_name: byId("load-name").value.trim(),
    max_seq_len: number("load-context"),
    cache_size: number("load-cache"),
    keep_others: !byId("load-replace").checked,
  };
}

function partsOf({ models, embedding }) {
  const parts = models.flatMap(({ id, replicas }) =>
    replicas
      .flatMap((replica) => replica.shards)
      .map((shard) => ({
        id,
        device: shard.device,
        planned: shard.weights_bytes + shard.cache_bytes + shard.overhead_bytes,
      })),
  );
  return embedding ? [...parts, { id: embedding.id, device: embedding.device, planned: embedding.planned_bytes }] : parts;
}

function describePlan(plan, running) {
  const paragraphs = plan.models.map(({ id, task, reason, notes, max_seq_len: context, replicas }) => {
    const caches = replicas.map((replica) => count(replica.cache_tokens)).join(" + ");
    const cache = task === "generate" ? `, cache for ${caches}` : "";
    const sentences = [reason, `Context of ${count(context)} tokens${cache}.`, ...notes];
    return element("p", "", element("strong", "", id), " ", element("span", "quiet", sentences.join(" ")));
  });
  // A plan that does not fit also omits the models that it could not place.
  const replaced = running.filter(({ id, workers }) => workers.length && !plan.models.some((model) => model.id === id));
  const unloads = plan.fits && replaced.length ? [`This unloads ${replaced.map(({ id }) => id).join(", ")}.`] : [];
  return [
    ...paragraphs,
    element("p", "notice", [...unloads, ...plan.warnings].join("\n")),
    element("p", "notice error", plan.fits ? "" : ["It does not fit.", ...plan.problems].join("\n")),
  ].filter((node) => node.textContent);
}
