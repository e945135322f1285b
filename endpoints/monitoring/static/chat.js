// A chat with one of the models. The history is kept only in this page.

import { attachments, thumbnail } from "./attachments.js";
import { byId, element, keyedList, setText } from "./dom.js";
import { stateOf } from "./models.js";

const FOLLOW_MARGIN_PX = 40;
// Appending text reflows the whole reply. Doing that for every token of a fast model would freeze the page.
const SHOW_EVERY_MS = 80;
// Naming a model in any other state could load it inline, which would unload those that are serving.
const canAnswer = (model) => model.on_demand || ["ready", "restarting", "loading"].includes(stateOf(model));

export function chatPanel(api, messages) {
  const [log, box, choice] = [byId("chat-log"), byId("chat-text"), byId("chat-model")];
  const showOptions = keyedList(choice, (option) => option.id, modelOption);
  const attached = attachments((error) => messages.show(byId("chat-error"), error.message));
  let history = [];
  let isChosen = false;
  let running = null;

  function showButtons() {
    choice.disabled = [...choice.options].every((option) => option.disabled);
    byId("chat-send").disabled = running !== null || (choice.selectedOptions[0]?.disabled ?? true);
    byId("chat-attach").hidden = !choice.selectedOptions[0]?.hasAttribute("data-vision");
    byId("chat-clear").disabled = running !== null;
    byId("chat-stop").disabled = running === null;
    // A screen reader waits for the whole reply.
    log.setAttribute("aria-busy", running !== null);
  }

  /** Once the user has picked a model or talked to it, only the user moves the chat to another. */
  function showModels(models) {
    const options = models.filter((model) => model.task === "generate" && canAnswer(model));
    let chosen = options.find(({ id }) => id === choice.value);
    // Until then, a model that is ready goes before one that would have to be loaded.
    if (!isChosen && chosen?.state === "unloaded") chosen = undefined;
    if (isChosen && !chosen) {
      chosen = models.find(({ id }) => id === choice.value) ?? { id: choice.value, state: "unloaded" };
      options.push(chosen);
    }
    if (options.length === 0) options.push({ id: "" });
    chosen ??= options.find(({ state }) => state === "ready") ?? options[0];
    showOptions(options);
    // Setting it anew would close an open list.
    if (choice.value !== chosen.id || choice.selectedIndex < 0) choice.value = chosen.id;
  }

  /** Applies a change and scrolls to the end, unless the user has scrolled up. */
  function withAutoScroll(change) {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_MARGIN_PX;
    change();
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  }

  async function send(event) {
    event.preventDefault();
    if (byId("chat-send").disabled) return;
    isChosen = true;
    const [text, images] = [box.value, attached.take()];
    const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    const question = { role: "user", content: parts.length > 0 ? [...parts, { type: "text", text }] : text };
    const thumbnails = element("div", "thumbnails", ...images.map(thumbnail));
    const body = { model: choice.value, messages: [...history, question], stream: true };
    const [reasoning, answer, ending] = [element("p", "quiet"), element("p", "answer"), element("p", "ending")];
    const turns = [
      element("div", "turn", element("h3", "", "You"), thumbnails, element("p", "", text)),
      element("div", "turn", element("h3", "", body.model), reasoning, answer, ending),
    ];
    log.append(...turns);
    log.scrollTop = log.scrollHeight;
    box.value = "";
    box.focus();
    setText(byId("chat-error"), "");
    running = new AbortController();
    showButtons();
    let [newReasoning, newAnswer, timer] = ["", "", null];
    function showNewText() {
      clearTimeout(timer);
      withAutoScroll(() => {
        if (newReasoning) reasoning.append(newReasoning);
        if (newAnswer) answer.append(newAnswer);
      });
      [newReasoning, newAnswer, timer] = ["", "", null];
    }
    try {
      const isLast = (chunk) => Boolean(chunk.choices[0]?.finish_reason);
      for await (const chunk of api.events("v1/chat/completions", { body, signal: running.signal, isLast })) {
        const { delta, finish_reason: reason } = chunk.choices[0] ?? {};
        newReasoning += delta?.reasoning_content ?? "";
        newAnswer += delta?.content ?? "";
        timer ??= setTimeout(showNewText, SHOW_EVERY_MS);
        if (reason === "length") withAutoScroll(() => setText(ending, "Reached the length limit"));
      }
    } catch (error) {
      withAutoScroll(() => setText(ending, running.signal.aborted ? "Stopped" : "Interrupted"));
      if (!running.signal.aborted) messages.show(byId("chat-error"), error.message);
    }
    showNewText();
    if (answer.textContent) {
      history.push(question, { role: "assistant", content: answer.textContent });
    } else if (byId("chat-error").textContent) {
      // The request failed with no answer, so put the question back in the input box.
      for (const turn of turns) turn.remove();
      box.value = [text, box.value].filter(Boolean).join("\n");
      attached.putBack(images);
    }
    if (document.activeElement === byId("chat-stop")) box.focus();
    running = null;
    showButtons();
  }

  byId("chat-form").addEventListener("submit", send);
  choice.addEventListener("change", () => {
    isChosen = true;
    showButtons();
  });
  byId("chat-stop").addEventListener("click", () => running.abort());
  byId("chat-clear").addEventListener("click", () => {
    history = [];
    log.replaceChildren();
    setText(byId("chat-error"), "");
  });
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("chat-form").requestSubmit();
  });
  return ({ models }) => {
    showModels(models);
    showButtons();
  };
}

function modelOption(id) {
  const node = new Option("", id);
  function update(model) {
    const state = stateOf(model);
    setText(node, id === "" ? "No model is loaded" : state === "ready" ? id : `${id} (${state})`);
    node.disabled = !canAnswer(model);
    node.toggleAttribute("data-vision", Boolean(model.vision));
  }
  return { node, update };
}
