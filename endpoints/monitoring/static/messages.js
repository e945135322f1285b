// Outcomes and errors describe one moment. Each is withdrawn once the status shows that the moment is over.

import { setText } from "./dom.js";

const sameRevision = (status, first) => status.revision === first.revision;

export class Messages {
  #shown = new Map();
  #startedAt = null;

  /**
   * Shows `text` in `node` while the same daemon runs and `holds(status, first)` is true, where `first` is the
   * first status since. By default, it holds until the models change.
   */
  show(node, text, holds = sameRevision) {
    setText(node, text);
    this.#shown.set(node, { holds, shownAtMs: performance.now(), first: null });
  }

  review(status) {
    const hasRestarted = status.started_at !== this.#startedAt;
    this.#startedAt = status.started_at;
    for (const [node, message] of this.#shown) {
      // A poll that was already under way knows less than the message does.
      if (status.askedAtMs < message.shownAtMs && !hasRestarted) continue;
      message.first ??= status;
      if (hasRestarted || !message.holds(status, message.first)) {
        setText(node, "");
        this.#shown.delete(node);
      }
    }
  }
}
