// Loads a model in two steps: it previews the plan, and then loads on condition that the plan still holds.

import { byId, element, keyedList, setMarkedText, setText } from "./dom.js";
import { count, percent } from "./figures.js";
import { deviceList } from "./memory.js";

export function loadPanel(api, messages, colourOf) {
  const showDevices = deviceList(byId("plan-cards"), colourOf, { observed: false });
  const showNames = keyedList(byId("load-names"), String, (name) => ({ node: new Option(name, name) }));
  const [state, error, progress] = [byId("load-state"), byId("load-error"), byId("load-progress")];
  let status = null;
  // `{body, settings}` of the latest preview, and `{plan, plannedAtMs}` once it is answered.
  let previewed = null;

  // The daemon reports the end of a step that is under way, so its text holds until then.
  const showStep = (text) => messages.show(state, text, () => true);

  function dropPreview() {
    previewed = null;
    byId("plan").hidden = byId("plan-outdated").hidden = true;
    setText(state, "");
    setText(error, "");
  }

  /** A new plan is not put in its place, where it could be confirmed before it was read. */
  function showOutdated() {
    const hadFocus = byId("plan").contains(document.activeElement) || document.activeElement === state;
    byId("plan").hidden = true;
    byId("plan-outdated").hidden = false;
    if (hadFocus) byId("preview-again").focus();
  }

  async function suggestNames() {
    // Without suggestions a name can still be typed, and the poll reports an outage.
    const { data } = await api.json("v1/models").catch(() => ({ data: [] }));
    const aliases = status.models.flatMap((model) => model.aliases);
    showNames(data.map((card) => card.id).filter((name) => !aliases.includes(name)));
  }

  /** With `settings`, the load changes those of a running model. */
  async function preview(body, settings = null) {
    if (byId("load-fields").disabled) return state.focus(); // One load is followed at a time.
    dropPreview();
    const request = (previewed = { body, settings });
    showStep("Planning…");
    try {
      const plan = await api.json("v1/model/plan", { body: { ...body, ...settings } });
      if (previewed !== request) return; // The form changed while planning.
      Object.assign(request, { plan, plannedAtMs: performance.now() });
      setMarkedText(byId("plan-change"), settings ? describeChange(body.model_name, settings) : "");
      showDevices(plan.devices, plan.host, partsOf(plan));
      byId("plan-text").replaceChildren(...describePlan(plan));
      setText(byId("load-start"), settings ? "Apply" : "Load");
      byId("load-start").disabled = !plan.fits;
      byId("plan").hidden = false;
      byId("plan").focus();
    } catch (problem) {
      if (previewed !== request) return;
      messages.show(error, problem.message);
      error.scrollIntoView({ block: "nearest" });
    }
    setText(state, "");
  }

  async function load() {
    const request = previewed;
    const body = { ...request.body, ...request.settings, if_revision: request.plan.revision };
    const name = body.model_name;
    const outcome = request.settings ? `Changed the settings of ${name}.` : `Loaded ${name}.`;
    const isInForce = ({ models }) =>
      request.plan.models.every(({ id }) => models.some((model) => model.id === id && model.state === "ready"));
    dropPreview();
    progress.removeAttribute("value");
    progress.hidden = false;
    showStep(`Loading ${name}…`);
    state.focus();
    byId("load-fields").disabled = true;
    try {
      // A draft model's events come first, with a `finished` of their own.
      const isLast = (step) => step.model_type === "model" && step.status === "finished";
      for await (const step of api.events("v1/model/load", { body, isLast })) {
        progress.value = step.module / step.modules;
        const what = step.model_type === "draft" ? `the draft model of ${name}` : name;
        if (isLast(step)) messages.show(state, [outcome, ...(step.warnings ?? [])].join("\n"), isInForce);
        else showStep(`Loading ${what}: ${percent(progress.value)}`);
      }
    } catch (problem) {
      if (problem.code === "stale_preview") {
        previewed = request;
        showOutdated();
      } else messages.show(error, problem.message);
      setText(state, "");
    }
    progress.hidden = true;
    byId("load-fields").disabled = false;
  }

  byId("load-name").addEventListener("focus", suggestNames);
  byId("load-form").addEventListener("input", dropPreview);
  byId("load-form").addEventListener("submit", (event) => {
    event.preventDefault();
    preview(requestBody());
  });
  byId("preview-again").addEventListener("click", () => preview(previewed.body, previewed.settings));
  byId("load-start").addEventListener("click", load);

  function fillForm(name) {
    if (byId("load-fields").disabled) return;
    byId("load-form").reset();
    byId("load-name").value = name;
  }

  return {
    previewLoad(id) {
      fillForm(id);
      preview(requestBody());
    },
    previewChange(id, settings) {
      fillForm("");
      preview({ model_name: id, keep_settings: true }, settings);
    },
    update(next) {
      const hasRestarted = status !== null && next.started_at !== status.started_at;
      status = next;
      if (status.askedAtMs > previewed?.plannedAtMs && status.revision !== previewed.plan.revision) {
        if (hasRestarted) dropPreview();
        else showOutdated();
      }
    },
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
        onHost: shard.host_bytes,
      })),
  );
  return embedding ? [...parts, { id: embedding.id, device: embedding.device, planned: embedding.planned_bytes }] : parts;
}

function describeChange(id, settings) {
  const written = Object.entries(settings).map(([key, value]) => `\`${key}: ${value}\``);
  return `This sets ${written.join(" and ")} for ${id}, and keeps its other settings. The config file is not changed.`;
}

function describePlan(plan) {
  const paragraphs = plan.models.map(({ id, task, reason, notes, max_seq_len: context, replicas }) => {
    const caches = replicas.map((replica) => count(replica.cache_tokens)).join(" + ");
    const cache = task === "generate" ? `, cache for ${caches}` : "";
    const sentences = [reason, `Context of ${count(context)} tokens${cache}.`, ...notes];
    return element("p", "", element("strong", "", id), " ", element("span", "quiet", sentences.join(" ")));
  });
  // A plan that does not fit is never followed, so it stops nothing.
  const effect = (verb, ids) => (plan.fits && ids.length > 0 ? [`This ${verb} ${ids.join(", ")}.`] : []);
  const notices = [...effect("unloads", plan.unloads), ...effect("restarts", plan.restarts), ...plan.warnings];
  return [
    ...paragraphs,
    element("p", "notice", notices.join("\n")),
    element("p", "notice error", plan.fits ? "" : ["It does not fit.", ...plan.problems].join("\n")),
  ].filter((node) => node.textContent);
}
