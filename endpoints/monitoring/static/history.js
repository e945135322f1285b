// Turns the counters of /v1/status into what happened between polls.

export const SPAN_S = 60;
// Tokens come in bursts, so each point covers the last few polls.
const POLLS_PER_POINT = 3;
// Past this, the tab was hidden or the daemon away, and the lines break.
const LONGEST_STEP_S = 5;

export class History {
  /** Oldest first: `{timeS, changes}`, with a Map from each model's id to how far its totals rose, and `span_s`. */
  points = [];
  #polls = [];

  add(timeS, models) {
    if (timeS - this.#polls.at(-1)?.timeS > LONGEST_STEP_S) this.#polls = [];
    const totals = new Map(models.map((model) => [model.id, model.totals]));
    const changes = new Map();
    for (const [id, now] of totals) {
      const fields = Object.keys(now);
      // Counters fall only when they start afresh, as after a restart.
      for (const poll of this.#polls) {
        if (fields.some((field) => now[field] < poll.totals.get(id)?.[field])) poll.totals.delete(id);
      }
      const base = this.#polls.find((poll) => poll.totals.has(id));
      if (!base) continue;
      const rises = fields.map((field) => [field, now[field] - base.totals.get(id)[field]]);
      changes.set(id, { ...Object.fromEntries(rises), span_s: timeS - base.timeS });
    }
    this.#polls = [...this.#polls, { timeS, totals }].slice(-POLLS_PER_POINT);
    this.points = [...this.points, { timeS, changes }].filter((point) => timeS - point.timeS <= SPAN_S);
  }
}
