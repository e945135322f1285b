// A chat with one of the ready models. The history is kept only in this page.

import { byId, element, optionList, setText } from "./dom.js";

const FOLLOW_MARGIN_PX = 40;
// Appending text reflows the whole reply. Doing that for every token of a fast model would freeze the page.
const SHOW_EVERY_MS = 80;

export function chatPanel(api) {
  const [log, box, choice] = [byId("chat-log"), byId("chat-text"), byId("chat-model")];
  const showModels = optionList(choice);
  let messages = [];
  let running = null;

  function showButtons() {
    choice.disabled = choice.length === 0;
    byId("chat-send").disabled = running !== null || choice.disabled;
    byId("chat-clear").disabled = running !== null;
    byId("chat-stop").disabled = running === null;
    // A screen reader waits for the whole reply.
    log.setAttribute("aria-busy", running !== null);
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
    const question = { role: "user", content: box.value };
    const body = { model: choice.value, messages: [...messages, question], stream: true };
    const [reasoning, answer, ending] = [element("p", "quiet"), element("p", "answer"), element("p", "ending")];
    const turns = [
      element("div", "turn", element("h3", "", "You"), element("p", "", question.content)),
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
      if (!running.signal.aborted) setText(byId("chat-error"), error.message);
    }
    showNewText();
    if (answer.textContent) {
      messages.push(question, { role: "assistant", content: answer.textContent });
    } else if (byId("chat-error").textContent) {
      // The request failed with no answer, so put the question back in the input box.
      for (const turn of turns) turn.remove();
      box.value = [question.content, box.value].filter(Boolean).join("\n");
    }
    if (document.activeElement === byId("chat-stop")) box.focus();
    running = null;
    showButtons();
  }

  byId("chat-form").addEventListener("submit", send);
  byId("chat-stop").addEventListener("click", () => running.abort());
  byId("chat-clear").addEventListener("click", () => {
    messages = [];
    log.replaceChildren();
    setText(byId("chat-error"), "");
  });
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("chat-form").requestSubmit();
  });
  return ({ models }) => {
    // Naming any other model could load it inline, which would unload those that are serving.
    showModels(models.filter((model) => model.task === "generate" && model.state === "ready").map((model) => model.id));
    showButtons();
  };
}
