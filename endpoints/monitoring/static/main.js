// Asks for the key, then polls /v1/status and hands each answer to the panels.

import { Api } from "./api.js";
import { chartsPanel } from "./charts.js";
import { chatPanel } from "./chat.js";
import { byId, palette, setText } from "./dom.js";
import { loadPanel } from "./load.js";
import { memoryPanel } from "./memory.js";
import { Messages } from "./messages.js";
import { modelsPanel } from "./models.js";
import { usagePanel } from "./usage.js";

const POLL_INTERVAL_MS = 1000;
const POLL_TIMEOUT_MS = 10000;
const WRONG_KEY = "That is not the admin key. An API key does not open this page.";
const OUTDATED_KEY = "The daemon no longer accepts the key that this tab had.";

const api = new Api();
const colourOf = palette();
const messages = new Messages();
const loader = loadPanel(api, messages, colourOf);
const panels = [
  (status) => messages.review(status),
  showDaemon,
  modelsPanel(api, messages, colourOf, loader),
  memoryPanel(colourOf),
  usagePanel(),
  chartsPanel(colourOf),
  loader.update,
  chatPanel(api, messages),
];

function showDaemon({ version, config }) {
  const error = config.error ? `The config was not applied, and the last good one still runs.\n${config.error}` : "";
  const notes = [
    config.applying && "A change to the config is being applied.",
    config.restart_needed.length > 0 && `Waiting for a restart: ${config.restart_needed.join(", ")}.`,
    ...config.warnings,
  ];
  setText(byId("version"), version);
  setText(byId("config-error"), error);
  setText(byId("file-errors"), Object.values(config.file_errors).join("\n"));
  setText(byId("config-notes"), notes.filter(Boolean).join("\n"));
}

function showConnection(label, tone, outage = "") {
  setText(byId("connection"), label);
  byId("connection").className = `badge ${tone}`;
  setText(byId("outage"), outage);
  byId("dashboard").classList.toggle("stale", outage !== "");
}

/** Resolves once a key has been typed. */
function askForKey(problem) {
  showConnection("Locked", "");
  byId("dashboard").hidden = byId("forget-key").hidden = true;
  byId("unload-dialog").close();
  byId("key-form").hidden = false;
  setText(byId("key-error"), problem);
  byId("key").focus();
  return new Promise((resolve) => {
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      resolve(byId("key").value.trim());
      byId("key").value = "";
    };
  });
}

const poll = (path) => api.json(path, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });

async function gainAccess() {
  for (let problem = api.hasKey ? OUTDATED_KEY : ""; ; problem = WRONG_KEY) {
    const { keys, admin } = await poll("page/access");
    // With keys off there is nothing to ask for, and /v1/status says why if it refuses.
    if (admin || !keys) {
      byId("key-form").hidden = true;
      byId("forget-key").hidden = !keys;
      return;
    }
    api.useKey("");
    api.useKey(await askForKey(problem));
  }
}

async function watch() {
  for (let hasAccess = false; ; ) {
    try {
      if (!hasAccess) await gainAccess();
      hasAccess = true;
      // A hidden tab does not poll, which keeps the request log quiet.
      if (!document.hidden) {
        const askedAtMs = performance.now();
        const status = { ...(await poll("v1/status")), askedAtMs };
        for (const show of panels) show(status);
        byId("dashboard").hidden = false;
        showConnection("Live", "good");
      }
    } catch (error) {
      // The daemon may come back with other keys, or with none.
      hasAccess = false;
      if (error.status !== 401) {
        const age = byId("dashboard").hidden ? "" : " The figures below are the last that were seen.";
        showConnection("Reconnecting", "warning", `${error.message} The page keeps trying.${age}`);
      }
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
  }
}

byId("forget-key").addEventListener("click", () => {
  api.useKey("");
  location.reload();
});
watch();
